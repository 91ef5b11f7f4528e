# A replay buffer of CartPole with stacks of four frames. Attach with stepstream.connect("cartpole").
name: cartpole
env:
  id: cartpole-control
frame_stack:
  n_frames: 4
workers:
  count: 2
  envs: 1024
  unroll: 128
replay:
  capacity: 1_000_000

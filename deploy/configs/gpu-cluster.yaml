# Eight GPU workers and two shards, for `stepstream submit`.
name: cartpole-gpu
env:
  id: cartpole-control
frame_stack:
  n_frames: 4
workers:
  count: 8
  envs: 16_384
  unroll: 64
  gpus: 1
replay:
  capacity: 50M
  shards: 2
cluster:
  autoscale_timeout_s: 900

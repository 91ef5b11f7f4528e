# Lock-step rollouts for PPO and its kin: one chunk from each worker for each published version.
name: on-policy
env:
  id: pendulum-control
workers:
  count: 2
  envs: 256
  unroll: 32
  max_policy_lag: 0
replay:
  mode: queue
  capacity: 32_768

# 84×84 frames in a prioritized buffer with 3-step returns, held to 4 sampled steps for each stored one.
name: pixels
env:
  id: catch-pixels
frame_stack:
  n_frames: 4
  layout: stacked
workers:
  count: 2
  envs: 32
  unroll: 128
replay:
  capacity: 100k
  min_size: 10k
  sampler: prioritized
  n_step: 3
  samples_per_insert: 4

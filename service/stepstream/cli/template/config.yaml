# yaml-language-server: $schema=config.schema.json
name: reach                # what `connect`, `status` and `stop` find the service by
backend: ray               # `inline` runs everything in train.py's own process, where breakpoints are hit
env:
  id: environment.py:make
  kwargs: {radius: 0.15}
policy:
  id: policy.py:make
  kwargs: {epsilon: 0.2}
workers:
  count: 1                 # processes, each on a GPU if there is one
  envs: 128                # copies of the environment in each
  unroll: 16               # steps of every copy between two changes of weights
replay:
  capacity: 200k
  n_step: 3
  gamma: 0.95
  samples_per_insert: 4    # workers wait for the learner, instead of taking its CPU

# The service that learner.py attaches to: stepstream serve examples/pytorch/service.yaml
name: cartpole-pytorch
env: cartpole-control
policy: policy.py:make_policy
workers: {count: 1, envs: 256, unroll: 32}
# The workers wait whenever no learner is sampling.
replay: {capacity: 500k, n_step: 5, samples_per_insert: 1}
eval: {workers: 1, envs: 100, every: 0}

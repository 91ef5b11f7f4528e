# The service that learner.py attaches to: stepstream serve examples/pytorch/service.yaml
name: cartpole-pytorch
env: cartpole-control
policy: policy.py:make_policy
workers: {count: 1, envs: 128, unroll: 64}
# The workers wait whenever no learner is sampling.
replay: {capacity: 200k, n_step: 3, samples_per_insert: 2}
eval: {workers: 1, envs: 100, every: 0}

# For Ray's cluster launcher: a CPU head on AWS, and up to eight GPU nodes that exist only while they are used.
# Push the image from deploy/Dockerfile, put its name below, and then:
#   ray get-auth-token --generate
#   ray up deploy/ray-cluster.yaml
#   ray dashboard deploy/ray-cluster.yaml        (forwards port 8265; leave it running)
#   stepstream submit deploy/configs/gpu-cluster.yaml --address http://127.0.0.1:8265
cluster_name: stepstream
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/stepstream:0.1.0
  container_name: stepstream
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  gpu:
    # Stated, so that stepstream can tell at once whether the workers will ever fit.
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6.2xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands: []
head_setup_commands:
  - pip install boto3
head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080

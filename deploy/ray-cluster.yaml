# For Ray's cluster launcher: a CPU head on AWS, and up to eight GPU nodes that exist only while they are used.
# Push the image from deploy/Dockerfile, and put its name below. For YOUR_AMI put the id of the region's current
# Deep Learning Base AMI, which has Docker and NVIDIA's driver (Ray's default is Ubuntu 18.04, too old for JAX):
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then:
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
  image: YOUR_REGISTRY/stepstream:0.2.0
  container_name: stepstream
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]  # Ray adds only --runtime=nvidia, which alone shows a container no GPU.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami YOUR_AMI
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
      ImageId: *ami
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

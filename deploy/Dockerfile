# From the repository's root:  docker build -f deploy/Dockerfile -t stepstream:0.2.0 .
# One image serves the head and the GPU nodes: JAX's CUDA wheels need only the host's driver.
FROM python:3.12-slim

# KubeRay's probes use wget; Ray's cluster launcher uses ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# EXTRAS=cuda,brax adds a suite, and cuda13 suits drivers from 580. RAY must match rayVersion in rayjob.yaml.
ARG EXTRAS=cuda
ARG RAY=2.61.0
COPY pyproject.toml README.md LICENSE /src/
COPY proto /src/proto
COPY workers /src/workers
COPY service /src/service
RUN pip install --no-cache-dir "/src[${EXTRAS}]" "ray[default]==${RAY}"

# At Ray's own niceness, 15, a busy learner starves the workers on its node.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
WORKDIR /app
COPY deploy/configs configs
CMD ["stepstream", "serve", "configs/cartpole.yaml"]

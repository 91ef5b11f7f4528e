# For KubeRay: a CPU head and a group of GPU workers, which serve the config in the ConfigMap.
# Push the image from deploy/Dockerfile, put its name below, and then:  kubectl apply -f deploy/rayjob.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: stepstream-config
data:
  config.yaml: |
    name: cartpole
    env:
      id: cartpole-control
    frame_stack:
      n_frames: 4
      padding: zero
      layout: flat
    workers:
      count: 4
      envs: 16_384
      unroll: 64
      gpus: 1
    replay:
      capacity: 20M
      shards: 4  # one on each GPU node
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stepstream
spec:
  entrypoint: stepstream serve /config/config.yaml
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image YOUR_REGISTRY/stepstream:0.2.0
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: config, mountPath: /config, readOnly: true}
          volumes:
            - name: config
              configMap:
                name: stepstream-config
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}

# A KubeRay RayJob for configs/h100-multinode.yaml: four nodes of eight H100s.
# NOT RUN, on Kubernetes or on a GPU. Set the image, the entrypoint, the node label and the RDMA resource, then:
#   kubectl create secret generic rollout-gateway --from-literal=key="$(openssl rand -hex 24)"
#   kubectl apply -f configs/ray/kuberay-h100.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollout-h100
spec:
  # The driver runs on the head, which has no GPU, so it must start its trainer ranks as Ray actors.
  # The gateway is for agents in other pods. Without any, leave out its command, key and Service.
  # Keep the quotes: KubeRay pastes this into its submitter's shell, which would otherwise run the trainer itself.
  entrypoint: sh -c 'rollout gateway --host 0.0.0.0 --port 8000 --wait 3600 & exec python /app/train.py'
  runtimeEnvYAML: |
    env_vars:
      ROLLOUT_CONFIG: /app/configs/h100-multinode.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's
    authOptions:
      mode: token # needs KubeRay 1.5.1 or later
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the controller needs none, and engines stay off this node
        disable-usage-stats: "true"
        metrics-export-port: "8080"
      template:
        metadata:
          labels: {rollout-gateway: rollout-h100}
        spec:
          containers:
            - name: ray-head
              image: &image YOUR-IMAGE # this project, installed, with the checkout at /app
              env:
                - name: ROLLOUT_GATEWAY_KEY
                  valueFrom: {secretKeyRef: {name: rollout-gateway, key: key}}
                # Ray would run its workers at nice 15, and a busy trainer would starve the engines of CPU.
                - &niceness {name: RAY_worker_niceness, value: "0"}
              resources:
                # The kept weights are on this disk: up to two copies of the model.
                requests: &head {cpu: "8", memory: 64Gi, ephemeral-storage: 200Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: h100
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          metrics-export-port: "8080"
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: [*niceness]
                securityContext:
                  capabilities: {add: [IPC_LOCK]} # RDMA pins memory
                resources:
                  # Without an RDMA device NCCL falls back to TCP between nodes. The name is your device plugin's,
                  # such as rdma/rdma_shared_device_a, nvidia.com/hostdev or vpc.amazonaws.com/efa.
                  requests: &worker {cpu: "96", memory: 1000Gi, nvidia.com/gpu: 8, rdma/ib: 1}
                  limits: *worker
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              # For NCCL and Ray's object store.
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 512Gi}
---
# The gateway speaks plain HTTP, so it stays inside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: rollout-gateway
spec:
  type: ClusterIP
  selector: {rollout-gateway: rollout-h100}
  ports:
    - {name: http, port: 8000}

# docs/deploy.md is the manual. A change to `models` is applied in place. Nearly any other change
# replaces the Ray cluster.

image:
  # Required. It holds the tags <tag>-gpu, <tag>-cpu and <tag>-slim, built from docker/Dockerfile.
  repository: ""
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

# These seven keys are those of fma-ray's own config: see docs/configuration.md.
models: {}
cors_origins: []  # Needed only with keys.insecure. With a key, pages of any origin may call.
budgets: {}
launchers: {}
engines: {}
autoscaling: {}
kubernetes:
  enabled: false  # The dual-Pods bridge. The chart fills in `namespace` and `provider_image`.
  admissionPolicy: true  # Only the bridge may write the labels and annotations that it manages.

# Worker groups, by name. With none, there is one group, `gpu`, with these defaults.
workers: {}
#  gpu:
#    replicas: 1          # Pods. With autoscaling, the fewest.
#    maxReplicas: 1       # More than `replicas` needs autoscaling.enabled.
#    gpus: 1              # For each Pod: 0, a whole number, or a fraction for KAI Scheduler.
#    borrowed: false      # Request no GPUs, and run on those that requester Pods hold.
#    claimTemplate: ""    # A ResourceClaimTemplate that gives the GPUs, by DRA.
#    cpu: 4               # 4 for each GPU; 2 with none.
#    memory: 64Gi         # 64Gi for each GPU; 8Gi with none. Sleepers' weights live here.
#    sharedMemory: 2Gi    # 2Gi for each GPU; 1Gi with none. It counts as part of `memory`.
#    image: ""            # By default <tag>-gpu, or <tag>-cpu with no GPUs.
#    env: []              # As in a container. Engines inherit these.
#    volumes: []
#    volumeMounts: []
#    labels: {}
#    annotations: {}
#    podSpec: {}          # Merged over the Pod's spec: nodeSelector, tolerations and so on.

head:
  cpu: 2
  memory: 6Gi
  labels: {}
  annotations: {}
  podSpec: {}

gateway:
  replicas: 1  # One runs on the head. Each further one has a small Pod, with the settings below.
  cpu: 1
  memory: 2Gi
  labels: {}
  annotations: {}
  podSpec: {}

service:
  type: ClusterIP
  annotations: {}

keys:
  # A Secret with `api-key`, for inference, and `admin-key`, for the status page and the `fma`
  # commands. With no `admin-key`, nobody can administer. By default the chart makes one, with both.
  existingSecret: ""
  insecure: false  # Inference needs no key. Administration still needs `admin-key`.

huggingFace:
  existingSecret: ""  # A Secret with `token`.

# Where workers keep weights and vLLM's compiled code. By default, each Pod's own scratch space.
cache:
  existingClaim: ""
  size: ""  # Makes a PersistentVolumeClaim, which an uninstall leaves.
  storageClass: ""
  accessMode: ReadWriteMany

# A Redis of yours, with which engines outlive the head Pod.
redis:
  address: ""  # host:port
  existingSecret: ""  # A Secret with `password`.

upgrade:
  # When a new Ray cluster gets the traffic. handOver: at once, which needs no spare GPUs.
  # overlap: once its workers have joined and preloaded, which needs a second set.
  strategy: handOver
  drainSeconds: 30  # How long the old cluster then stays, for its requests in flight.

networkPolicy:
  enabled: true
  clients: []  # Peers that may reach the gateway, Prometheus included. By default, any.
  operator:  # The peer that may reach Ray's dashboard.
    namespaceSelector: {}
    podSelector:
      matchLabels: {app.kubernetes.io/component: kuberay-operator}

monitoring:
  podMonitor: false  # This and `alerts` need the Prometheus operator.
  alerts: false
  dashboard: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # For your Prometheus to select them by.

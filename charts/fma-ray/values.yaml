# docs/deploy.md explains how to use this chart. A change to `models` or to a group's size is
# applied to the running Ray cluster. A change to the Pods or to the rest of fma-ray's config makes
# KubeRay replace the cluster. See docs/upgrades.md.

image:
  # Required. Build docker/Dockerfile, and push <tag>-gpu, <tag>-cpu and <tag>-slim here.
  repository: ""
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # The names of Secrets for pulling the images.

# The next eight keys are the same as in fma-ray's config file. See docs/configuration.md.
models: {}
# This matters only with keys.insecure. A web page that has a key may call from any origin.
cors_origins: []
budgets: {}
launchers: {}
engines: {}
autoscaling: {}
request_log: {}
kubernetes:
  # This runs the bridge for llm-d's dual Pods. The chart gives it its namespace and images.
  enabled: false
  # This stops anyone but the bridge from writing the labels and annotations that it manages.
  admissionPolicy: true

# Ray's worker groups, by name. If you give none, there is one called `gpu`, with these defaults.
workers: {}
#  gpu:
#    replicas: 1          # The number of Pods. With autoscaling, this is the minimum.
#    maxReplicas: 1       # A value above `replicas` needs autoscaling.enabled.
#    gpus: 1              # GPUs per Pod: 0, a whole number, or a fraction for KAI Scheduler.
#    borrowed: false      # Request no GPUs, and run on those that requester Pods hold.
#    claimTemplate: ""    # A ResourceClaimTemplate that gives the GPUs, by DRA.
#    cpu: 4               # The default is 4 per GPU, or 2 with no GPU.
#    memory: 64Gi         # 64Gi per GPU, or 8Gi with no GPU. It holds sleeping engines' weights.
#    sharedMemory: 2Gi    # 2Gi per GPU, or 1Gi with no GPU. It counts towards `memory`.
#    image: ""            # The default is <tag>-gpu, or <tag>-cpu with no GPUs.
#    env: []              # Variables, written as for a container. Engines inherit them.
#    volumes: []
#    volumeMounts: []
#    labels: {}
#    annotations: {}
#    podSpec: {}          # This is merged into the Pod's spec: nodeSelector, tolerations and so on.

# Ray's head Pod. It runs the controller, a gateway and the bridge, but no model.
head:
  cpu: 2
  memory: 6Gi
  labels: {}
  annotations: {}
  podSpec: {}

# Ray's autoscaler, which runs beside the head if autoscaling.enabled is set.
autoscaler:
  cpu: 0.5
  memory: 1Gi

serviceAccount:
  name: ""  # The name of the account that the chart makes for the head. By default, the release's.

gateway:
  # The head and every worker run a gateway. Each replica after the first adds a Pod that runs only
  # a gateway, with the settings below.
  replicas: 1
  cpu: 1
  memory: 2Gi
  labels: {}
  annotations: {}
  podSpec: {}

# The Service in front of the gateways, <release>-serve-svc. An upgrade changes it at once.
service:
  type: ClusterIP
  annotations: {}
  # For a load balancer with annotations, this stops KubeRay from setting the type without them.
  admissionPolicy: true

keys:
  # The name of a Secret with any of `api-key`, for inference, `admin-key`, for the status page and
  # the `fma` commands, and `keys.yaml`, for named keys. By default, the chart creates a Secret with
  # the first two. A change to the Secret reaches the running cluster.
  existingSecret: ""
  # If true, inference needs no key while the Secret has no `keys.yaml`. Administration needs one.
  insecure: false

huggingFace:
  existingSecret: ""  # The name of a Secret with a Hugging Face token under `token`.

# The volume for weights and vLLM's compiled code. By default, each worker has its own emptyDir.
cache:
  existingClaim: ""
  size: ""  # A size creates a PersistentVolumeClaim. `helm uninstall` does not delete it.
  storageClass: ""
  accessMode: ReadWriteMany

# The head's volume for the request log and the usage totals. By default it is an emptyDir, so they
# are lost with the head Pod. With a volume, an upgrade's new head starts on the old head's node.
state:
  existingClaim: ""
  size: ""  # A size, such as 2Gi, creates a PersistentVolumeClaim. `helm uninstall` keeps it.
  storageClass: ""
  accessMode: ReadWriteOnce

# Your own Redis, for Ray's fault tolerance. With it, engines survive a restart of the head Pod.
redis:
  address: ""  # host:port
  existingSecret: ""  # The name of a Secret with the password under `password`.

upgrade:
  # This says when a new Ray cluster gets the traffic:
  #   handOver: at once. This needs no extra GPUs.
  #   overlap: once its workers have joined and preloaded. This needs a second set of GPUs.
  strategy: handOver
  # The old cluster then stays whole for this long, before its Pods drain. `auto` is 5, or 120 if
  # they are from a release that cannot drain.
  drainSeconds: auto
  # If this is above 0, Helm returns only when the workers are Ready and the models are rolled out.
  # It fails if the change is refused, or takes longer than this. Give Helm a longer --timeout.
  waitSeconds: 0
  attempt: 0  # Raise this to try a refused change again, if your tool only renders the chart.

drain:
  # How long a Pod that is evicted or replaced may take to finish its requests. An idle one goes
  # within seconds.
  graceSeconds: 600

# Each group gets a PodDisruptionBudget, unless it is borrowed.
disruptionBudget:
  enabled: true
  maxUnavailable: 1  # Evictions leave the group at most this many Pods short of its `replicas`.

networkPolicy:
  enabled: true
  clients: []  # The peers that may reach the gateway, Prometheus included. If empty, any may.
  # The peers that may reach providers, which ask for no key. If empty, the namespace's Pods may.
  providerClients: []
  operator:  # This peer is KubeRay's operator, which may reach Ray's dashboard.
    namespaceSelector: {}
    podSelector:
      matchLabels: {app.kubernetes.io/component: kuberay-operator}

monitoring:
  podMonitor: false  # This and `alerts` need the Prometheus operator.
  # If true, the PodMonitor sends `admin-key` in place of `api-key`, so metrics name every key.
  keyNames: false
  alerts: false
  dashboard: false  # This creates a ConfigMap that Grafana's sidecar picks up.
  labels: {}  # These go on all three objects, so that your Prometheus can select them.

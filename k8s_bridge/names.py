"""The labels, annotations, finalizers and HTTP paths of the dual-Pods protocol.

Objects in users' clusters hold these values, so they must not change. The chart's admission policy
(templates/policy.yaml) lists the ones that only the bridge may write.
"""

LLM_D_PREFIX = "dual-pods.llm-d.ai/"
FMA_RAY_PREFIX = "fma-ray/"

# Annotations that a user puts on a requester. It has either CONFIG or PATCH.
CONFIG = LLM_D_PREFIX + "inference-server-config"  # It asks for a launcher-backed provider.
PATCH = LLM_D_PREFIX + "server-patch"  # It asks for a direct provider.
ADMIN_PORT = LLM_D_PREFIX + "admin-port"  # Where the bridge calls the requester's stub.

# An annotation that a user puts on an InferenceServerConfig, with keys of a config file's model.
MODEL_CONFIG = FMA_RAY_PREFIX + "model-config"

# What the bridge puts on a requester.
STATUS = LLM_D_PREFIX + "status"  # An annotation with its current errors, as JSON.
INSTANCE = LLM_D_PREFIX + "instance"  # A label with the id of its launcher-backed engine.
REQUESTER_FINALIZER = LLM_D_PREFIX + "requester"

# What the bridge puts on both Pods of a pair.
ACCELERATORS = LLM_D_PREFIX + "accelerators"  # An annotation with the GPUs' UUIDs.
DUAL = LLM_D_PREFIX + "dual"  # A label with the other Pod's name.

# Labels on a provider.
ENGINE = FMA_RAY_PREFIX + "engine"  # Its engine's id. This label is what makes a Pod a provider.
SLEEPING = LLM_D_PREFIX + "sleeping"
LAUNCHER_CONFIG = LLM_D_PREFIX + "launcher-config-name"
NODE_NAME = LLM_D_PREFIX + "node-name"
COMPONENT = "app.kubernetes.io/component"  # It is "launcher" on a launcher-backed one, as in llm-d.

# Annotations on a provider.
REQUESTER = LLM_D_PREFIX + "requester"  # "<UID> <name>". This is the record of a binding.
NOMINAL = LLM_D_PREFIX + "nominal"  # A hash that is equal for interchangeable direct providers.
MODEL = FMA_RAY_PREFIX + "model"
SERVED_CONFIG = FMA_RAY_PREFIX + "serving"  # What its config said when it was created, as JSON.
ROUTE = FMA_RAY_PREFIX + "route"  # A digest of what its Secret holds.
OWNED_GPUS = FMA_RAY_PREFIX + "owned-gpus"  # Its requester holds no GPU, so it uses a launcher's.
PORTION = FMA_RAY_PREFIX + "part"  # What its last requester held of each GPU, such as 1/2.

PROVIDER_FINALIZER = LLM_D_PREFIX + "provider"

SCALING_FOR = FMA_RAY_PREFIX + "scaling-for"  # A label on a scaling Pod, with its source's UID.

# Annotations on providers and scaling Pods, which the cluster autoscaler reads.
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DAEMON_SET_POD = "cluster-autoscaler.kubernetes.io/daemonset-pod"

# Labels that KubeRay puts on a Ray Pod.
RAY_CLUSTER = "ray.io/cluster"
RAY_GROUP = "ray.io/group"

CONTAINER = "inference-server"  # The name of the main container of a requester or a provider.
GPU = "nvidia.com/gpu"
VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"  # The variable by which a container is given its GPUs.
GPU_MAP = "gpu-map"  # A ConfigMap that gives the index of each GPU's UUID, by node.
LEASE = "fma-ray-bridge"

# The routes on a requester's admin port.
STUB_GPUS = "/v1/dual-pods/accelerators"
STUB_GPU_MEMORY = "/v1/dual-pods/accelerator-memory-usage"
STUB_BECOME_READY = "/v1/become-ready"
STUB_BECOME_UNREADY = "/v1/become-unready"
STUB_SET_LOG = "/v1/set-log"
STUB_PROXY_CONFIG = "/v1/proxy/config"

# The routes of a launcher-backed provider, besides inference.
PROVIDER_READY = "/fma/ready"
PROVIDER_SERVING = "/fma/serving"  # PUT starts its forwarding, and DELETE stops it.

# The security context of every container that the bridge defines.
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}

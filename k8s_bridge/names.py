"""The labels, annotations and finalizers. Users' objects hold them, so they cannot change."""

DUAL_PODS = "dual-pods.llm-d.ai/"

CONFIG = DUAL_PODS + "inference-server-config"
PATCH = DUAL_PODS + "server-patch"
ADMIN_PORT = DUAL_PODS + "admin-port"
STATUS = DUAL_PODS + "status"
ACCELERATORS = DUAL_PODS + "accelerators"
DUAL = DUAL_PODS + "dual"
INSTANCE = DUAL_PODS + "instance"
REQUESTER = DUAL_PODS + "requester"  # The provider's annotation, and the requester's finalizer.
PROVIDER = DUAL_PODS + "provider"  # The provider's finalizer.
NOMINAL = DUAL_PODS + "nominal"
SLEEPING = DUAL_PODS + "sleeping"
LAUNCHER_CONFIG = DUAL_PODS + "launcher-config-name"
NODE_NAME = DUAL_PODS + "node-name"

OWN = "fma-ray/"
ENGINE = OWN + "engine"  # A label on every provider: its engine's id.
MODEL = OWN + "model"
SERVING = OWN + "serving"  # JSON: what a launcher-backed provider's config was when it was made.
ROUTE = OWN + "route"  # A digest of what its Secret holds.
OWNED = OWN + "owned-gpus"  # While it is bound to a requester that holds no GPU.
PART = OWN + "part"  # The fraction of each GPU that its last requester held, such as 1/2.
SCALING_FOR = OWN + "scaling-for"  # A label on a scaling Pod: its source's UID.

CONTAINER = "inference-server"
GPU = "nvidia.com/gpu"
GPU_MAP = "gpu-map"
LEASE = "fma-ray-bridge"

PROVIDER_READY = "/fma/ready"
PROVIDER_SERVING = "/fma/serving"

# For the containers that the bridge makes up.
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}

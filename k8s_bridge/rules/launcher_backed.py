"""Builds a launcher-backed provider: its Pod, its Secret, and the call that turns it on and off.

The engine itself runs under a launcher, in a Ray worker's Pod. The provider only gives the engine
an address of its own for Services to select. It runs `fma provider`, a small proxy, which reads the
engine's URL and secret from a Secret that has the Pod's name.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field

from fma_ray import ports
from fma_ray.config.schema import Kubernetes
from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.routing import Route
from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import disruptions, steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CallTopic, HttpCall, PutSecret

_SECRET_DIRECTORY = "/etc/fma-engine"
_FIRST_UNPRIVILEGED_PORT = 1024
# An evicted provider's requests have 2 minutes to finish. One that has none exits at once.
_GRACE_PERIOD_S = 130


@dataclass(frozen=True, kw_only=True)
class ServedConfig:
    """What a provider's InferenceServerConfig said when the provider was created.

    It is stored in an annotation, so the field names must not change. A provider without such a
    config has no annotation, and gets the defaults.
    """

    revision: str = ""
    port: int = 8000
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, provider: Object) -> "ServedConfig":
        return cls(**json.loads(objects.annotations(provider).get(names.SERVED_CONFIG, "{}")))

    @property
    def default_labels(self) -> dict[str, str]:
        """llm-d's label for a launcher, unless the config uses that key while it serves."""
        return {} if names.COMPONENT in self.labels else {names.COMPONENT: "launcher"}


def new_pod(
    view: ClusterView, *, engine_id: str, model: str, node: str, gpus: tuple[str, ...]
) -> Object:
    """Return an unbound provider Pod for an engine."""
    name = f"fma-{objects.slug(model, 40)}-{engine_id}"
    labels = {
        names.ENGINE: engine_id,
        names.NODE_NAME: objects.label_value(node),
        names.SLEEPING: "false",
    }
    annotations = {names.MODEL: model, names.ACCELERATORS: ",".join(gpus)}
    served = ServedConfig()
    config = view.configs.get(model)
    if config and config.model:
        served = ServedConfig(
            revision=config.model.settings_digest,
            port=config.model.port,
            labels=config.model.labels,
            annotations=config.model.annotations,
        )
        labels |= config.launcher_config.labels
        annotations |= config.launcher_config.annotations
        annotations[names.SERVED_CONFIG] = json.dumps(asdict(served))
        if config.model.launcher_config:
            labels[names.LAUNCHER_CONFIG] = objects.label_value(config.model.launcher_config)
    metadata = {
        "name": name,
        "labels": served.default_labels | labels,
        "annotations": annotations,
    }
    spec = _pod_spec(view.settings, node=node, port=served.port, secret_name=name)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    disruptions.make_evictable(pod, owner=view.nodes[node])
    return pod


def pull_secrets(settings: Kubernetes) -> Object:
    """Return the field of a Pod's spec with which it pulls `provider_image`, if it needs one."""
    secrets = [{"name": name} for name in settings.image_pull_secrets]
    return {"imagePullSecrets": secrets} if secrets else {}


def is_outdated(view: ClusterView, provider: Object) -> bool:
    """Return whether the provider's config has been edited or deleted since it was created."""
    config = view.configs.get(objects.annotations(provider).get(names.MODEL, ""))
    if not (config and config.model):
        return True
    return config.model.settings_digest != ServedConfig.of(provider).revision


def sync_secret(provider: Object, engine: ObservedEngine | None) -> list[PutSecret]:
    """Return the step that writes the engine's route to the provider's Secret, if that is due.

    An annotation records a digest of what was written. So the bridge needs no permission to read
    Secrets, and the change to the Pod makes the kubelet refresh the volume at once.
    """
    if not (engine and engine.route and names.SERVED_CONFIG in objects.annotations(provider)):
        return []
    patches = steps.patch_metadata(provider, annotations={names.ROUTE: _digest(engine.route)})
    if not patches:
        return []
    owner = objects.reference(provider)
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": objects.name(provider), "ownerReferences": [owner]},
        "stringData": {"url": engine.route.url, "secret": engine.route.secret},
    }
    return [PutSecret(secret=secret, then=patches[0])]


def set_forwarding_call(
    provider: Object, engine: ObservedEngine | None, *, forwarding: bool, body: str = ""
) -> HttpCall | None:
    """Return the call that starts or stops the provider's forwarding.

    Return None until the provider is ready and its Secret holds the engine's current route.
    """
    route = engine.route if engine else None
    if not (route and objects.is_ready(provider)):
        return None
    if objects.annotations(provider).get(names.ROUTE) != _digest(route):
        return None
    base_url = ports.http_url(objects.ip(provider), ServedConfig.of(provider).port)
    return HttpCall(
        pod_uid=objects.uid(provider),
        topic=CallTopic.FORWARDING,
        method="PUT" if forwarding else "DELETE",
        url=base_url + names.PROVIDER_SERVING,
        # The secret itself is never sent, because another Pod may have this address by now.
        token=hashlib.sha256(route.secret.encode()).hexdigest(),
        body=body,
        restart_count=objects.restart_count(provider),
    )


def listed_targets(view: ClusterView, provider: Object) -> str:
    """Return the JSON that tells a provider which adapters and presets its model has now."""
    config = view.configs.get(objects.annotations(provider).get(names.MODEL, ""))
    return config.listed_targets if config else ""


def _pod_spec(settings: Kubernetes, *, node: str, port: int, secret_name: str) -> Object:
    container = {
        "name": names.CONTAINER,
        "image": settings.provider_image,
        "command": ["fma", "provider"],
        "env": [
            {"name": "PROVIDER_PORT", "value": str(port)},
            {"name": "PROVIDER_SECRET", "value": _SECRET_DIRECTORY},
        ],
        "ports": [{"name": "http", "containerPort": port}],
        "readinessProbe": {
            "httpGet": {"path": names.PROVIDER_READY, "port": port},
            "periodSeconds": 1,
        },
        "volumeMounts": [{"name": "engine", "mountPath": _SECRET_DIRECTORY, "readOnly": True}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
        "securityContext": names.UNPRIVILEGED,
    }
    spec = {
        "nodeName": node,
        "containers": [container],
        # The Secret is optional, so that the Pod can start while its engine is still starting.
        "volumes": [{"name": "engine", "secret": {"secretName": secret_name, "optional": True}}],
        # The Pod has to run on its engine's node, whatever taints that has.
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _GRACE_PERIOD_S,
        **pull_secrets(settings),
    }
    if port < _FIRST_UNPRIVILEGED_PORT:
        sysctl = {"name": "net.ipv4.ip_unprivileged_port_start", "value": str(port)}
        spec["securityContext"] = {"sysctls": [sysctl]}
    return spec


def _digest(route: Route) -> str:
    return objects.digest([route.url, route.secret])

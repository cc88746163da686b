"""The provider Pod of an engine in a launcher, and its Secret."""

import hashlib
import json
from dataclasses import asdict, dataclass, field

from fma_ray import ports
from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.routing import Route
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules import steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Call, PutSecret, Step

_SECRET_FOLDER = "/etc/fma-engine"


@dataclass(frozen=True)
class Serving:
    """What the provider's config said when it was made. An engine of no such config has none."""

    revision: str = ""
    port: int = 8000
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, provider: Object) -> "Serving":
        return cls(**json.loads(objects.annotations(provider).get(names.SERVING, "{}")))


def pod_name(model: str, engine: str) -> str:
    return f"fma-{objects.slug(model, 40)}-{engine}"


def new_pod(facts: Facts, engine: str, model: str, node: str, gpus: tuple[str, ...]) -> Object:
    name, config = pod_name(model, engine), facts.configs.get(model)
    labels = {
        names.ENGINE: engine,
        names.NODE_NAME: objects.label_value(node),
        names.SLEEPING: "false",
    }
    annotations = {names.MODEL: model, names.ACCELERATORS: ",".join(gpus)}
    serving = Serving()
    if config and (declared := config.model):
        serving = Serving(declared.revision, declared.port, declared.labels, declared.annotations)
        labels |= config.launcher.labels
        annotations |= config.launcher.annotations | {names.SERVING: json.dumps(asdict(serving))}
        if declared.launcher_config:
            labels[names.LAUNCHER_CONFIG] = objects.label_value(declared.launcher_config)
    probe = {"httpGet": {"path": names.PROVIDER_READY, "port": serving.port}, "periodSeconds": 1}
    container = {
        "name": names.CONTAINER,
        "image": facts.settings.provider_image,
        "command": ["fma", "provider"],
        "env": [
            {"name": "PROVIDER_PORT", "value": str(serving.port)},
            {"name": "PROVIDER_SECRET", "value": _SECRET_FOLDER},
        ],
        "ports": [{"name": "http", "containerPort": serving.port}],
        "readinessProbe": probe,
        "volumeMounts": [{"name": "engine", "mountPath": _SECRET_FOLDER, "readOnly": True}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
        "securityContext": names.UNPRIVILEGED,
    }
    spec = {
        "nodeName": node,
        "containers": [container],
        # Optional, so that the Pod starts while its engine does.
        "volumes": [{"name": "engine", "secret": {"secretName": name, "optional": True}}],
        "tolerations": [{"operator": "Exists"}],  # It goes wherever its engine is.
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    if serving.port < 1024:
        lowest = {"name": "net.ipv4.ip_unprivileged_port_start", "value": str(serving.port)}
        spec["securityContext"] = {"sysctls": [lowest]}
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def keep_secret(provider: Object, engine: ObservedEngine | None) -> list[Step]:
    """The annotation spares us from reading Secrets, and makes a kubelet renew the volume now."""
    if not (engine and engine.route and names.SERVING in objects.annotations(provider)):
        return []
    if not (patch := steps.amend(provider, annotations={names.ROUTE: _digest(engine.route)})):
        return []
    owner = {
        "apiVersion": "v1",
        "kind": "Pod",
        "name": objects.name(provider),
        "uid": objects.uid(provider),
    }
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": objects.name(provider), "ownerReferences": [owner]},
        "stringData": {"url": engine.route.url, "secret": engine.route.secret},
    }
    return [PutSecret(secret, patch[0])]


def telling(provider: Object, engine: ObservedEngine | None, *, serving: bool) -> Call | None:
    """The call that starts or stops its forwarding, once it could be made."""
    route = engine.route if engine else None
    if not (route and objects.is_ready(provider)):
        return None
    if objects.annotations(provider).get(names.ROUTE) != _digest(route):
        return None
    url = ports.http_url(objects.ip(provider), Serving.of(provider).port) + names.PROVIDER_SERVING
    # Not the secret itself, since the address may by now be another Pod's.
    token = hashlib.sha256(route.secret.encode()).hexdigest()
    method = "PUT" if serving else "DELETE"
    return Call(objects.uid(provider), "serving", objects.restarts(provider), method, url, token)


def _digest(route: Route) -> str:
    return objects.digest([route.url, route.secret])

"""Reads a Pod's role in the dual-Pods protocol from its labels and annotations."""

from fractions import Fraction

from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at


def is_provider(pod: Object) -> bool:
    return names.ENGINE in objects.labels(pod)


def is_requester(pod: Object) -> bool:
    """Return whether the Pod asks for a provider, or once did and still has our finalizer."""
    annotations = objects.annotations(pod)
    asks = names.CONFIG in annotations or names.PATCH in annotations
    return (asks and not is_provider(pod)) or names.REQUESTER_FINALIZER in objects.finalizers(pod)


def is_direct(provider: Object) -> bool:
    """Return whether the provider runs the user's own server, rather than a proxy for an engine."""
    return names.NOMINAL in objects.annotations(provider)


def engine_id(provider: Object) -> str:
    """Return the id of the provider's engine, or "" for a Pod that is not a provider."""
    return objects.labels(provider).get(names.ENGINE, "")


def requester_uid(provider: Object) -> str:
    """Return the UID of the requester that the provider is bound to, or "" if it is unbound."""
    return objects.annotations(provider).get(names.REQUESTER, "").partition(" ")[0]


def requester_name(provider: Object) -> str:
    """Return the name of the requester that the provider is bound to, or "" if it is unbound."""
    return objects.annotations(provider).get(names.REQUESTER, "").partition(" ")[2]


def is_labelled_asleep(provider: Object) -> bool:
    return objects.labels(provider).get(names.SLEEPING) == "true"


def gpus_of(provider: Object) -> tuple[str, ...]:
    """Return the UUIDs of the GPUs that the provider's engine is on."""
    listed = objects.annotations(provider).get(names.ACCELERATORS, "")
    return tuple(gpu for gpu in listed.split(",") if gpu)


def portion_of(provider: Object) -> Fraction | None:
    """Return what the provider's last requester held of each GPU, or None if it held them whole."""
    text = objects.annotations(provider).get(names.PORTION)
    return Fraction(text) if text else None


def main_container(spec: Object | None) -> Object | None:
    """Return the container called `inference-server` in a Pod spec, if it has one."""
    for container in list_at(spec, "containers"):
        if at(container, "name") == names.CONTAINER:
            found: Object = container
            return found
    return None


def asks_for_gpus(pod: Object) -> bool:
    """Return whether a container has a limit above 0 on any of NVIDIA's resources."""
    return any(
        resource.startswith("nvidia.com/") and count != "0"
        for container in pod["spec"]["containers"]
        for resource, count in (at(container, "resources", "limits") or {}).items()
    )


def names_its_gpus(pod: Object) -> bool:
    """Return whether the main container chooses its own GPUs, as llm-d's pinned requesters do."""
    return any(
        entry["name"] == names.VISIBLE_GPUS
        and entry.get("value", "") not in ("", "all", "none", "void")
        for entry in list_at(main_container(pod["spec"]), "env")
    )

"""Works out how much of which GPUs a Pod holds, by applying `sharing` to the `ClusterView`."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from fma_ray.protocol.bridge import ObservedEngine
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.sharing import dra, fractions, portions
from k8s_bridge.sharing.ledger import LedgerEntry
from k8s_bridge.sharing.portions import GpuPortion
from k8s_bridge.sharing.quantities import MIB


def ledger_entry(view: ClusterView, pod: Object) -> LedgerEntry:
    """Return the DRA devices that a Pod was given, and how many GPUs it asks for."""
    claims = dra.claims_of(pod, view.resource_claims).values()
    return LedgerEntry(
        pod_name=objects.name(pod),
        device_keys=frozenset(dra.allocated_device_keys(claims)),
        requested_gpus=dra.requested_gpus(pod, claims),
    )


def explain_unscheduled(view: ClusterView, requester: Object) -> str:
    """Return the status of a requester that has no node, with the reason if the ledger shows it."""
    gpu_counts = Counter(gpu.node for gpu in view.dra_gpus.values())
    if gpu_counts and "resourceClaims" in requester["spec"]:
        entry = ledger_entry(view, requester)
        if not any(view.ledger.fits(node, count, entry) for node, count in gpu_counts.items()):
            return (
                "it has no node yet: no node has enough free GPUs for its ResourceClaims, "
                f"which need {entry.requested_gpus}"
            )
    return "it has no node yet"


def requester_portion(
    view: ClusterView, requester: Object, gpus: Sequence[str], claimed_gpus: Sequence[dra.DraGpu]
) -> GpuPortion | None:
    """Return what a requester holds of each of its GPUs, or None if it asks for no fraction.

    `claimed_gpus` is empty unless the GPUs come from ResourceClaims. Their size then comes from the
    ResourceSlices, and otherwise from the node's label.
    """
    request = fractions.parse(requester)
    if not request:
        return None
    if not claimed_gpus and len(gpus) != request.devices:
        problem = f"is the number of GPUs that it asks for, but its stub lists {len(gpus)}"
        raise fractions.InvalidError(fractions.COUNT, str(request.devices), problem)
    sizes_bytes = [gpu.memory_bytes for gpu in claimed_gpus if gpu.memory_bytes]
    if sizes_bytes:
        gpu_mib = Fraction(min(sizes_bytes), MIB)
    else:
        gpu_mib = portions.gpu_memory_mib(view.nodes.get(objects.node_of(requester)))
    return portions.resolve(request, gpu_mib)


def engine_portion(view: ClusterView, engine: ObservedEngine) -> GpuPortion | None:
    """Return the portion of an engine without a requester, which follows from its model's share.

    Return None if the engine has whole GPUs, or if their size is not known.
    """
    if engine.fraction >= 1:
        return None
    request = fractions.FractionRequest(container=names.CONTAINER, fraction=engine.fraction)
    try:
        return portions.resolve(request, portions.gpu_memory_mib(view.nodes.get(engine.node)))
    except ValueError:
        return None


def add_fraction_annotations(
    view: ClusterView, new_provider: Object, portion: GpuPortion | None
) -> None:
    """Annotate a provider that is about to be created with its portion, if the config says to."""
    style = view.settings.fraction_annotations
    if portion and style != "off":
        annotations = new_provider["metadata"]["annotations"]
        annotations |= portions.annotations(
            portion,
            container=names.CONTAINER,
            gpu_ids=roles.gpus_of(new_provider),
            existing=annotations,
            cdi=style == "cdi",
        )

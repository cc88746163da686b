"""What part of which GPUs a Pod holds, and the annotations that say so on a provider."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules.facts import Facts
from k8s_bridge.sharing import allotment, dra, fractions
from k8s_bridge.sharing.allotment import Allotment
from k8s_bridge.sharing.ledger import Holding
from k8s_bridge.sharing.quantities import MIB


def of(facts: Facts, pod: Object) -> Holding:
    reservations = dra.claims_of(pod, facts.resource_claims).values()
    return Holding(
        objects.name(pod), frozenset(dra.keys(reservations)), dra.charge(pod, reservations)
    )


def why_no_node(facts: Facts, requester: Object) -> str:
    counts = Counter(gpu.node for gpu in facts.dra_gpus.values())
    if counts and "resourceClaims" in requester["spec"]:
        holding = of(facts, requester)
        if not any(facts.ledger.fits(node, gpus, holding) for node, gpus in counts.items()):
            return f"it has no node yet: none has {holding.charge} free for its ResourceClaims"
    return "it has no node yet"


def allotted(
    facts: Facts, requester: Object, gpus: Sequence[str], by_reservation: Sequence[dra.Gpu]
) -> Allotment | None:
    """None for a requester that asks for no fraction."""
    if not (request := fractions.parse(requester)):
        return None
    if not by_reservation and len(gpus) != request.devices:
        why = f"is the number of GPUs that it asks for, but its stub lists {len(gpus)}"
        raise fractions.InvalidError(fractions.COUNT, str(request.devices), why)
    if sizes := [gpu.memory_bytes for gpu in by_reservation if gpu.memory_bytes]:
        return allotment.allot(request, Fraction(min(sizes), MIB))
    return allotment.allot(request, allotment.card_mib(facts.nodes.get(objects.node_of(requester))))


def for_share(facts: Facts, node: str, part: Fraction) -> Allotment | None:
    """For an engine whose fraction comes from its model. None where the card's size is unknown."""
    try:
        request = fractions.Request(names.CONTAINER, fraction=part)
        return (
            allotment.allot(request, allotment.card_mib(facts.nodes.get(node)))
            if part < 1
            else None
        )
    except ValueError:
        return None


def annotate(facts: Facts, provider: Object, given: Allotment | None) -> None:
    """Add NvFractions' annotations to a provider that is about to be made, if they are wanted."""
    if given and (form := facts.settings.fraction_annotations) != "off":
        notes, gpus = provider["metadata"]["annotations"], objects.gpus_of(provider)
        notes |= allotment.annotations(given, names.CONTAINER, gpus, notes, cdi=form == "cdi")

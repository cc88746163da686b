"""A requester that has no provider: find what it holds, have an engine chosen, and record that."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from fma_ray.protocol.bridge import ObservedReservation, ReservationRequested
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules import direct, holdings, mirror, steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.requesters import report, stub_call
from k8s_bridge.rules.steps import Create, Decision, Question, Step
from k8s_bridge.sharing import dra, fractions
from k8s_bridge.sharing.allotment import Allotment

_MIB_PER_SLEEPER = 4096


class _NotYetError(Exception):
    """With no `problem`, it only waits for an answer, and that is not worth a write."""

    def __init__(self, problem: str | None, question: Question | None = None) -> None:
        self.problem, self.question = problem, question


def decide(facts: Facts, requester: Object) -> Decision:
    node = objects.node_of(requester)
    if objects.is_going(requester):
        unheld = steps.amend(requester, finalizers={names.REQUESTER: False})
        return Decision([*unheld, *_letting_go(facts, requester)])
    cordoned = objects.at(facts.nodes.get(node), "spec", "unschedulable")
    if cordoned or names.DUAL in objects.labels(requester):  # It is bound at most once.
        return Decision(steps.delete(requester))
    reservation = None
    try:
        reservation, pod, given = _reservation(facts, requester)
        return _record(facts, requester, reservation, pod, given)
    except ValueError as error:
        return Decision(report(facts, requester, [str(error)], held=False), reservation)
    except _NotYetError as wait:
        todo: list[Step] = [wait.question] if wait.question else []
        if wait.problem:
            todo += report(facts, requester, [wait.problem], held=False)
        return Decision(todo, reservation)


def _letting_go(facts: Facts, requester: Object) -> list[Step]:
    """Our stub outlasts SIGTERM, and so holds its GPUs, until it hears this."""
    with suppress(ValueError):
        call = stub_call(requester, "ready", "POST", "/v1/become-unready")
        running = objects.at(requester, "status", "phase") == "Running" and objects.ip(requester)
        if running and facts.answer(call) is None:
            return [call]
    return []


def _reservation(
    facts: Facts, requester: Object
) -> tuple[ReservationRequested, Object | None, Allotment | None]:
    """Also return the Pod that a direct provider would be, and what a fraction comes to."""
    notes, node = objects.annotations(requester), objects.node_of(requester)
    if names.CONFIG in notes and names.PATCH in notes:
        raise ValueError(f"it has both {names.CONFIG} and {names.PATCH}; give one")
    if names.CONFIG not in notes and names.PATCH not in notes:
        raise ValueError(f"it has neither {names.CONFIG} nor {names.PATCH}")
    fractions.parse(requester)  # KAI would never schedule an invalid one, so say it first.
    count = _config_gpus(facts, notes[names.CONFIG]) if names.CONFIG in notes else None
    if not node:
        raise ValueError(holdings.why_no_node(facts, requester))
    if facts.node_is_gone(node):
        raise ValueError(f"its node {node} is gone, or going")
    if not objects.ip(requester):
        raise ValueError("it has no IP address yet")
    stub_call(requester, "ready", "POST", "")  # Only to check its port.
    by_reservation = dra.gpus_of(requester, facts.resource_claims, facts.dra_gpus)
    gpus = tuple(sorted(gpu.uuid for gpu in by_reservation)) or _stubs_gpus(facts, requester)
    given = holdings.allotted(facts, requester, gpus, by_reservation)
    part = given.part if given and given.part < 1 else None
    label = f"the requester {objects.name(requester)}"
    reservation = ReservationRequested(objects.uid(requester), "", gpus, label=label, fraction=part)
    if count is None:
        pod = _direct_pod(facts, requester, gpus, part)
        return replace(reservation, model=direct.model_of(pod), external=True), pod, given
    if gpus:
        _check_lent(facts, node, gpus)
    if 0 < len(gpus) < count:
        raise ValueError(f"its config needs {count} GPUs, and it holds {len(gpus)}")
    return replace(reservation, model=notes[names.CONFIG], devices=gpus[:count]), None, given


def _config_gpus(facts: Facts, name: str) -> int:
    if not (config := facts.configs.get(name)):
        raise ValueError(f"there is no InferenceServerConfig {name[:253]!r}")
    if not config.model:
        raise ValueError(f"the InferenceServerConfig {name} is invalid: {'; '.join(config.errors)}")
    return config.model.share.devices


def _stubs_gpus(facts: Facts, requester: Object) -> tuple[str, ...]:
    if not (objects.asks_for_gpus(requester) or fractions.is_fractional(requester)):
        return ()
    call = stub_call(requester, "gpus", "GET", "/v1/dual-pods/accelerators")
    found = _answer(facts, call, "its stub does not answer")
    if not (
        isinstance(found, list) and all(isinstance(gpu, str) and "," not in gpu for gpu in found)
    ):
        raise ValueError("its stub should list its GPUs as a JSON array of UUIDs")
    if not any(found):
        raise ValueError("it asks for GPUs, but its stub lists none")
    return tuple(sorted(set(filter(None, found))))


def _check_lent(facts: Facts, node: str, gpus: tuple[str, ...]) -> None:
    known = facts.snapshot.gpus
    for key in gpus:
        if key in known and known[key].node == node:
            if not known[key].borrowed:
                raise ValueError(f"a Ray worker owns {key}; on such a node, ask for no GPU")
        elif any(gpu.node == node for gpu in known.values()):
            raise ValueError(f"the launcher on the node {node} does not know the GPU {key[:80]!r}")
        else:
            raise ValueError(f"no launcher is up on the node {node} yet")


def _direct_pod(
    facts: Facts, requester: Object, gpus: tuple[str, ...], part: Fraction | None
) -> Object:
    if not gpus:
        raise ValueError(f"with {names.PATCH} it has to ask for a GPU")
    try:
        patched = _answer(facts, direct.rendering(requester), f"{names.PATCH} was not applied")
    except ValueError as error:
        raise ValueError(f"{names.PATCH}: {error}") from None
    if isinstance(patched, str):  # The API server's reason.
        raise ValueError(f"{names.PATCH}: {patched}")
    assert isinstance(patched, dict)
    return direct.new_pod(facts, requester, patched, gpus, part)


def _answer(facts: Facts, question: Question, failure: str) -> object:
    answer = facts.answer(question)
    if answer is None or answer.error:
        raise _NotYetError(f"{failure}: {answer.error}" if answer else None, question)
    return answer.value


def _record(
    facts: Facts,
    requester: Object,
    reservation: ReservationRequested,
    pod: Object | None,
    given: Allotment | None,
) -> Decision:
    place = facts.snapshot.reservations.get(reservation.reservation)
    if place is None or not place.engine or not set(reservation.devices) <= set(place.devices):
        raise _NotYetError(place.problem if place else None)
    engine, provider = facts.snapshot.engines.get(place.engine), facts.providers.get(place.engine)
    if engine and engine.model != reservation.model:  # Chosen for what it asked for before.
        raise _NotYetError(None)
    if (
        engine
        and engine.state is EngineState.ASLEEP
        and reservation.devices
        and facts.settings.check_gpu_memory
    ):
        _check_memory(facts, requester)
    held = report(facts, requester, [], gpus=place.devices, held=True)
    binding = {names.REQUESTER: f"{reservation.reservation} {objects.name(requester)}"}
    binding |= {} if reservation.devices else {names.OWNED: "true"}
    binding |= {names.PART: str(reservation.fraction)} if reservation.fraction else {}
    dual = {names.DUAL: objects.label_value(objects.name(requester))}
    if provider and objects.bound_to(provider):
        return Decision(held, reservation)  # Its last requester is still being let go.
    if provider and objects.is_going(provider):  # Its engine goes with it, and another is chosen.
        return Decision([*held, *steps.delete(provider)], reservation)
    if provider:
        kept = {names.PROVIDER: True}
        bind = steps.amend(
            provider,
            labels=dual,
            annotations={names.PART: None, **binding},
            finalizers=kept,
            exactly_as_seen=True,
        )
        return Decision([*held, *bind], reservation)
    if pod is None:
        pod = _mirror_pod(facts, reservation, place)
    else:
        # This Pod is the engine, so it waits until the scheduler has made room and begun its start.
        reservation = replace(reservation, engine=place.engine)
        if engine is None or engine.state is not EngineState.STARTING:
            return Decision(held, reservation)
    pod["metadata"]["labels"] |= dual | {names.ENGINE: place.engine}
    pod["metadata"]["annotations"] |= binding
    holdings.annotate(facts, pod, given)
    pod["metadata"]["finalizers"] = [names.PROVIDER]
    return Decision([*held, Create(pod)], reservation)


def _mirror_pod(
    facts: Facts, reservation: ReservationRequested, place: ObservedReservation
) -> Object:
    if not place.node:
        raise ValueError("the launcher that was chosen for it lacks FMA_NODE_NAME")
    if facts.node_is_gone(place.node):
        raise ValueError(f"the launcher that was chosen for it is on {place.node}, which is gone")
    return mirror.new_pod(facts, place.engine, reservation.model, place.node, place.devices)


def _check_memory(facts: Facts, requester: Object) -> None:
    call = stub_call(requester, "memory", "GET", "/v1/dual-pods/accelerator-memory-usage")
    usage = _answer(facts, call, "its stub does not give the GPUs' memory")
    limit = facts.budgets.sleepers_per_gpu * _MIB_PER_SLEEPER
    if not (isinstance(usage, dict) and all(type(mib) in (int, float) for mib in usage.values())):
        raise ValueError("its stub should give the GPUs' memory as a JSON object of MiB")
    if over := [key for key, mib in usage.items() if mib > limit]:
        raise _NotYetError(f"over {limit} MiB of {over[0]} is in use, so the wake waits", call)

"""A requester and the provider that is bound to it, from the binding until both are let go."""

from dataclasses import replace

from fma_ray.protocol.bridge import Duality, ObservedEngine, ReservationRequested
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules import binding, direct, mirror, providers, steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.requesters import report, stub_call
from k8s_bridge.rules.steps import Call, Decision, Step

# Past the end of its grace period, no finalizer of ours holds a Pod for longer. It is more than a
# drain's default deadline.
FINALIZER_LIFE_S = 180.0
_WORTH_SAYING_S = 5.0


def decide(facts: Facts, uid: str, now_s: float) -> Decision:
    requester = facts.requesters.get(uid)
    by_age = sorted(facts.bound.get(uid, {}).values(), key=_age)
    if not by_age:
        return binding.decide(facts, requester) if requester else Decision()
    provider, place = by_age[0], facts.snapshot.reservations.get(uid)
    stamps = [objects.deleted_at_s(pod) for pod in (requester, provider) if pod]
    left_s = min((stamp + FINALIZER_LIFE_S - now_s for stamp in stamps if stamp), default=None)
    expired = left_s is not None and left_s <= 0
    node = objects.node_of(provider) or (objects.node_of(requester) if requester else "")
    if node and facts.node_is_gone(node):
        return _abandon(facts, requester, provider)
    if objects.is_going(provider) or expired:
        decision = _tear_down(facts, requester, provider, expired=expired)
    elif place and place.exit_reason:
        # The claim stays until this is on record, or it would be forgotten.
        decision = Decision(steps.delete(provider), _reservation(provider))
    elif (
        not requester
        or objects.is_going(requester)
        or facts.node_is_gone(objects.node_of(requester))
    ):
        decision = _release(facts, uid, provider)
    else:
        decision = _serve(facts, requester, provider, rivals=by_age[1:])
    return replace(decision, again_in_s=None if expired else left_s)


def _serve(facts: Facts, requester: Object, provider: Object, rivals: list[Object]) -> Decision:
    uid, engine = objects.uid(requester), _engine(facts, provider)
    place = facts.snapshot.reservations.get(uid)
    errors = [place.problem] if place else []
    if rivals:
        both = ", ".join(map(objects.name, (provider, *rivals)))
        errors.append(f"more than one provider is bound to it: {both}")
    awake = bool(engine and engine.state is EngineState.AWAKE and engine.reservation == uid)
    dual = {names.DUAL: objects.label_value(objects.name(requester))}
    call: Call | None
    if objects.is_direct(provider):
        call = direct.powering(provider, asleep=False) if objects.ip(provider) else None
        todo = direct.drive(facts, provider, engine)
        if direct.is_broken(provider):
            errors.append(f"its provider {objects.name(provider)} has restarted, and is not ready")
    else:
        call = mirror.telling(provider, engine, serving=True)
        todo = [call] if call and awake and not facts.done(call) else []
    obeys = call is not None and facts.done(call)
    # A Service must not select it before it forwards.
    serving = awake and (obeys or providers.is_marked_serving(provider))
    marks = providers.mark(provider, engine, serving=serving, labels=dual, held=True)
    todo += mirror.keep_secret(provider, engine) or marks
    up = awake and objects.is_ready(provider)
    # While it is up, and only our own knowledge is lacking, the stub keeps what it has.
    if objects.ip(requester) and (not up or obeys):
        try:
            path = "/v1/become-ready" if up else "/v1/become-unready"
            tell = stub_call(requester, "ready", "POST", path)
            answer = facts.answer(tell)
            todo += [] if facts.done(tell) else [tell]
            errors += (
                [f"its stub does not answer: {answer.error}"] if answer and answer.error else []
            )
        except ValueError as error:
            errors.append(str(error))
    if call and (answer := facts.answer(call)) and answer.failing_s > _WORTH_SAYING_S:
        errors.append(f"its provider {objects.name(provider)} does not obey: {answer.error}")
    labels = {names.DUAL: objects.label_value(objects.name(provider))}
    if not objects.is_direct(provider):
        labels[names.INSTANCE] = objects.labels(provider)[names.ENGINE]
    todo += report(
        facts, requester, errors, labels=labels, gpus=objects.gpus_of(provider), held=True
    )
    return Decision(todo, _reservation(provider))


def _release(facts: Facts, uid: str, provider: Object) -> Decision:
    """Stop the traffic, then drain and sleep, then unbind. The provider stays."""
    engine, is_direct = _engine(facts, provider), objects.is_direct(provider)
    if is_direct and direct.is_broken(provider):
        return Decision(steps.delete(provider))
    todo: list[Step] = [*providers.mark(provider, engine, serving=False)]
    stop = None if is_direct else mirror.telling(provider, engine, serving=False)
    untold = [stop] if stop and not facts.done(stop) else []
    # A provider that does not answer must not keep the GPU: the gate will turn its requests away.
    if providers.is_marked_serving(provider) or (stop and facts.answer(stop) is None):
        held = (
            engine is not None and engine.reservation == uid and engine.state is EngineState.AWAKE
        )
        return Decision([*todo, *untold], _reservation(provider) if held else None)
    if uid in facts.snapshot.reservations or uid in facts.unsettled:
        return Decision(todo + (direct.drive(facts, provider, engine) if is_direct else []))
    if (engine is None and not is_direct) or providers.is_outdated(facts, provider):
        return Decision(steps.delete(provider))
    if is_direct and not (engine and engine.state is EngineState.ASLEEP):
        return Decision(todo + direct.drive(facts, provider, engine))
    if (
        engine
        and engine.borrowed
        and not engine.reservation
        and engine.state is not EngineState.ASLEEP
    ):
        return Decision(todo)  # A new controller never knew the claim, and is putting it to sleep.
    unbind = providers.mark(
        provider,
        engine,
        serving=False,
        labels={names.DUAL: None},
        annotations={names.REQUESTER: None, names.OWNED: None},
        held=False,
    )
    return Decision([*unbind])


def _tear_down(
    facts: Facts, requester: Object | None, provider: Object, *, expired: bool
) -> Decision:
    """Stop the engine and delete the requester. Its finalizer goes once the provider has."""
    engine = _engine(facts, provider)
    decision = Decision(
        steps.delete(provider), engines_to_stop=objects.labels(provider)[names.ENGINE]
    )
    decision.steps += [] if decision.steps else providers.mark(provider, engine, serving=False)
    if requester and objects.deleted_at_s(requester) is None:
        decision.steps += steps.delete(requester)
    elif not decision.steps and (expired or engine is None or objects.is_direct(provider)):
        decision.steps += steps.amend(provider, finalizers={names.PROVIDER: False})
        if requester and expired:
            decision.steps += steps.amend(requester, finalizers={names.REQUESTER: False})
    return decision


def _abandon(facts: Facts, requester: Object | None, provider: Object) -> Decision:
    """The node is going or gone. The requester first, while the binding still says to."""
    for pod, finalizer in ((requester, names.REQUESTER), (provider, names.PROVIDER)):
        if pod:
            todo = steps.delete(pod, at_once=objects.node_of(pod) not in facts.nodes)
            if todo := todo or [*steps.amend(pod, finalizers={finalizer: False})]:
                break
    return Decision(todo, engines_to_stop=objects.labels(provider)[names.ENGINE])


def duality(facts: Facts, uid: str) -> Duality | None:
    requester = facts.requesters.get(uid)
    provider = next(iter(facts.bound.get(uid, {}).values()), None)
    if not (requester and provider):
        return None
    # A direct provider is held to its requester's node before it is scheduled there.
    node = objects.node_of(provider) or objects.node_of(requester)
    return Duality(objects.name(requester), node, objects.gpus_of(provider))


def _reservation(provider: Object) -> ReservationRequested:
    """From the provider alone, since it is the record of the binding."""
    notes, is_direct = objects.annotations(provider), objects.is_direct(provider)
    uid, _, name = notes[names.REQUESTER].partition(" ")
    return ReservationRequested(
        reservation=uid,
        model=direct.model_of(provider) if is_direct else notes.get(names.MODEL, ""),
        devices=() if names.OWNED in notes else tuple(sorted(objects.gpus_of(provider))),
        engine=objects.labels(provider)[names.ENGINE],
        external=is_direct,
        label=f"the requester {name}",
        fraction=objects.part_of(provider),
    )


def _engine(facts: Facts, provider: Object) -> ObservedEngine | None:
    return facts.snapshot.engines.get(objects.labels(provider)[names.ENGINE])


def _age(pod: Object) -> tuple[str, str]:
    return pod["metadata"].get("creationTimestamp", ""), objects.name(pod)

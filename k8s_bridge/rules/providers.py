"""Keeping a provider's labels true, and the providers of engines that no requester holds."""

from collections.abc import Mapping

from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules import direct, holdings, mirror, steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.mirror import Serving
from k8s_bridge.rules.steps import Create, Decision, Patch, Step


def decide(facts: Facts, engine_id: str) -> Decision:
    """A provider that is bound, or about to be, is its requester's business."""
    engine, provider = facts.snapshot.engines.get(engine_id), facts.providers.get(engine_id)
    if provider is None:
        if engine_id in facts.engines_to_stop:
            return Decision(engines_to_stop=engine_id)
        if (
            not engine
            or engine.external
            or engine.reservation
            or engine.state is EngineState.STOPPING
        ):
            return Decision()
        if facts.node_is_gone(engine.node):
            return Decision()
        pod = mirror.new_pod(facts, engine_id, engine.model, engine.node, engine.devices)
        holdings.annotate(facts, pod, holdings.for_share(facts, engine.node, engine.fraction))
        return Decision([Create(pod)])
    if objects.bound_to(provider):
        return Decision()
    if objects.deleted_at_s(provider):
        return Decision(
            [*steps.amend(provider, finalizers={names.PROVIDER: False})], engines_to_stop=engine_id
        )
    is_direct, node = objects.is_direct(provider), objects.node_of(provider)
    if node and node not in facts.nodes:
        return Decision(steps.delete(provider, at_once=True))
    if is_direct and (objects.is_going(provider) or direct.is_broken(provider)):
        return Decision(steps.delete(provider))
    if not (engine or is_direct):
        return Decision(steps.delete(provider))
    todo: list[Step] = [
        *mark(provider, engine, serving=False, labels={names.DUAL: None}, held=False)
    ]
    if is_direct:
        return Decision(todo + direct.drive(facts, provider, engine))
    stop = mirror.telling(provider, engine, serving=False)
    todo = mirror.keep_secret(provider, engine) or todo
    return Decision(todo + ([stop] if stop and not facts.done(stop) else []))


def mark(
    provider: Object,
    engine: ObservedEngine | None,
    *,
    serving: bool,
    labels: Mapping[str, str | None] | None = None,
    annotations: Mapping[str, str | None] | None = None,
    held: bool | None = None,
) -> list[Patch]:
    """Say what its engine is doing. The config's own labels are on only while it is `serving`."""
    config = Serving.of(provider)
    wanted_labels = {key: value if serving else None for key, value in config.labels.items()}
    wanted_notes = {key: value if serving else None for key, value in config.annotations.items()}
    if engine:
        wanted_labels[names.SLEEPING] = "true" if engine.state is EngineState.ASLEEP else "false"
        wanted_notes[names.ACCELERATORS] = ",".join(engine.devices)
    if engine and engine.node:
        wanted_labels[names.NODE_NAME] = objects.label_value(engine.node)
    return steps.amend(
        provider,
        labels={**wanted_labels, **(labels or {})},
        annotations={**wanted_notes, **(annotations or {})},
        finalizers={} if held is None else {names.PROVIDER: held},
        exactly_as_seen=True,
    )


def is_marked_serving(provider: Object) -> bool:
    config = Serving.of(provider)
    labelled = config.labels.keys() & objects.labels(provider).keys()
    return bool(labelled or config.annotations.keys() & objects.annotations(provider).keys())


def is_outdated(facts: Facts, provider: Object) -> bool:
    if objects.is_direct(provider):
        return False
    config = facts.configs.get(objects.annotations(provider).get(names.MODEL, ""))
    return not (config and config.model and config.model.revision == Serving.of(provider).revision)

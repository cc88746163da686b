"""Words the problems that an operator has to know of. Each becomes an Event and a status note."""

from collections.abc import Collection
from dataclasses import dataclass

from fma_ray.config.names import targets
from k8s_bridge import roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import disruptions, steps
from k8s_bridge.rules.cluster_view import ClusterView

_MAX_CAUSE_CHARACTERS = 500
_LLM_D_POLICIES = ("fma-immutable-fields", "fma-bound-serverreqpod")


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Something that stays wrong until somebody removes its cause."""

    subject: Object  # A reference to the object that gets the Event.
    reason: str  # The Event's reason.
    message: str


def refused_write(step: steps.Step, error: str, subject: Object) -> Problem:
    """Describe a step that the API server has refused."""
    message = f"Kubernetes refused to let the bridge {_action(step)}: {_sentence(error)}"
    if any(policy in error for policy in _LLM_D_POLICIES):
        message += (
            " That policy is llm-d's. Give the bridge a service account whose name ends in"
            " -fma-controllers, as docs/from-llm-d.md says."
        )
    return Problem(subject=objects.reference(subject), reason="WriteRefused", message=message)


def rejected_provider(view: ClusterView, engine_id: str) -> Problem | None:
    """Describe an engine's provider if its kubelet has refused to run it."""
    provider = view.providers.get(engine_id)
    rejection = disruptions.rejection_of(provider) if provider else None
    if not (provider and rejection):
        return None
    subject = view.requesters.get(roles.requester_uid(provider), provider)
    message = (
        f"The kubelet of {objects.node_of(provider)} rejected the provider "
        f"{objects.name(provider)}, which will be made again: {_sentence(rejection)}"
    )
    return Problem(subject=objects.reference(subject), reason="ProviderRejected", message=message)


def name_conflict(
    view: ClusterView, server_config: Object, config_names: Collection[str]
) -> Problem | None:
    """Describe the names that an InferenceServerConfig shares with fma-ray's own config, if any."""
    name = objects.name(server_config)
    parsed = view.configs.get(name)
    own_names = targets({name: parsed.model}) if parsed and parsed.model else [name]
    shared = ", ".join(repr(each) for each in own_names if each in config_names)
    if not shared:
        return None
    effect = "it gets no engine" if name in config_names else "the gateway serves the config's"
    message = (
        f"The InferenceServerConfig {name} and fma-ray's config both use the name {shared}, "
        f"so {effect}. Rename one of them."
    )
    return Problem(subject=objects.reference(server_config), reason="NameConflict", message=message)


def _action(step: steps.Step) -> str:
    match step:
        case steps.CreatePod():
            return f"create pods/{objects.name(step.pod)}"
        case steps.DeletePod():
            return f"delete pods/{step.name}"
        case steps.PatchObject():
            return f"update {'the status of ' if step.status else ''}{step.kind.plural}/{step.name}"
        case steps.PutSecret():
            return f"give pods/{step.then.name} its Secret"
        case _:
            return "try out a server patch on a PodTemplate"


def _sentence(cause: str) -> str:
    return " ".join(cause.split())[:_MAX_CAUSE_CHARACTERS].rstrip(".") + "."

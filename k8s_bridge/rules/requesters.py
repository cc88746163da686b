"""What the bridge asks of a requester's stub, and tells its owner."""

import json
import re
from collections.abc import Mapping, Sequence

from fma_ray import ports
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules import steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Call, Step

_LINE_CHARACTERS = 1000


def stub_call(requester: Object, topic: str, method: str, path: str) -> Call:
    """Raise ValueError if the Pod's annotation is no port."""
    port = objects.annotations(requester).get(names.ADMIN_PORT, "8081")
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"{names.ADMIN_PORT} should be a port number (found {port[:40]!r})")
    url = ports.http_url(objects.ip(requester), int(port)) + path
    return Call(objects.uid(requester), topic, objects.restarts(requester), method, url)


def report(
    facts: Facts,
    requester: Object,
    errors: Sequence[str],
    *,
    labels: Mapping[str, str] | None = None,
    gpus: Sequence[str] = (),
    held: bool | None = None,
) -> list[Step]:
    """`held` says whether it should have our finalizer."""
    refusal = facts.refusals.get(objects.uid(requester))
    lines = [_one_line(error) for error in (*errors, refusal) if error]
    annotations = {names.STATUS: json.dumps({"Errors": lines or None}, separators=(",", ":"))}
    if gpus:
        annotations[names.ACCELERATORS] = ",".join(gpus)
    finalizers = {} if held is None else {names.REQUESTER: held}
    return [*steps.amend(requester, labels=labels, annotations=annotations, finalizers=finalizers)]


def _one_line(error: str) -> str:
    """An engine's log says most at its end."""
    line, half = " ".join(error.split()), _LINE_CHARACTERS // 2
    return line if len(line) <= _LINE_CHARACTERS else f"{line[:half]} ... {line[-half:]}"

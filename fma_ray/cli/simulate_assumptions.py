"""Prints what a simulation assumes, with the option that changes each assumption."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from rich.table import Table

from fma_ray.protocol.shares import Share
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.units import format_bytes, format_names, format_seconds, plural

_Row = tuple[str, str, str]  # An option, its value, and what that is.
_MAX_SHARES_NAMED = 8


def assumptions_table(hardware: SimulatedHardware) -> Table:
    """Build a table of the assumptions. Those that have no effect in this run are left out."""
    table = Table("OPTION", "ASSUMED", "FOR", box=None, pad_edge=False)
    for row in (*_memory(hardware), *_switches(hardware), *_engines(hardware)):
        table.add_row(*row)
    return table


def assumptions_json(hardware: SimulatedHardware, shares: Mapping[str, Share]) -> dict[str, object]:
    """Return the `assumptions` of `--json`, with the automatic shares if there are any."""
    fields = asdict(hardware)
    del fields["gpus"], fields["profiles"]
    sizes = {
        name: {"gpus": share.devices, "size_bytes": share.size_bytes}
        for name, share in shares.items()
    }
    return fields | {"shares": sizes} if sizes else fields


def describe_shares(shares: Mapping[str, Share]) -> str:
    """Say what `gpu: auto` has come to."""
    each = [f"{name} ({share})" for name, share in shares.items()]
    return f"Automatic shares: {format_names(each, _MAX_SHARES_NAMED)}."


def _memory(hardware: SimulatedHardware) -> Iterator[_Row]:
    yield "--gpus-per-node", str(hardware.gpus_per_node), "GPUs on each node"
    yield "--gpu-memory", format_bytes(hardware.gpu_bytes), "each GPU"
    yield "--host-memory", format_bytes(hardware.host_bytes), "each node"
    yield "--disk-space", format_bytes(hardware.disk_bytes), "each node"
    weights = "each model's weights"
    profiled = {name for name, profile in hardware.profiles.items() if profile.weight_bytes}
    if known := len(hardware.measured_weights.keys() | profiled):
        weights += f" (except {known} of known size)"
    yield "--model-size", format_bytes(hardware.model_bytes), weights
    yield "--process-memory", format_bytes(hardware.process_bytes), "an engine's processes"
    yield "--residue", format_bytes(hardware.residue_bytes), "a sleeper, on its GPU"
    members = Counter(group.key for group in hardware.groups.values())
    sizes = [size for size in members.values() if size > 1]
    yield "--groups", str(len(sizes)), f"sharing engines, with {plural(sum(sizes), 'model')}"


def _switches(hardware: SimulatedHardware) -> Iterator[_Row]:
    size = hardware.model_bytes
    switch = format_seconds(hardware.sleep_s(size) + hardware.wake_s(size))
    if hardware.switch_s is None:
        yield "--switch-time", switch, "that size, computed from the next two rows"
        overhead = format_seconds(hardware.switch_overhead_s)
        yield "--switch-overhead", overhead, "a switch, besides its copies"
        yield "--link-speed", _speed(hardware.link_bytes_per_s), "a wake from host memory"
        yield "--pin-speed", _speed(hardware.pin_bytes_per_s), "a first sleep in host memory"
    else:
        yield "--switch-time", switch, "every sleep and wake together"
    yield "--disk-speed", _speed(hardware.disk_bytes_per_s), "weights on the disk, and first loads"
    yield "--start-time", format_seconds(hardware.start_s), "a warm start"
    yield "--profile-fraction", f"{hardware.profile_fraction:g}", "the part of it that holds a GPU"


def _engines(hardware: SimulatedHardware) -> Iterator[_Row]:
    yield "--concurrency", str(hardware.concurrency), "requests at once in an engine"
    yield "--half-speed-at", f"{hardware.half_speed_at:g}", "others that halve a request's speed"
    yield "--tokens-per-second", f"{hardware.tokens_per_s:g}", "one response alone"
    if hardware.can_pause:
        yield "--no-pause", "off", "built-in engines, which pause requests"
        yield "--prompt-tokens", str(hardware.prompt_tokens), "a paused request's prompt"
        yield "--prefill-speed", f"{hardware.prefill_tokens_per_s:g}/s", "tokens prefilled again"
    else:
        yield "--no-pause", "on", "all engines, which drain"


def _speed(bytes_per_s: int) -> str:
    return f"{format_bytes(bytes_per_s)}/s"

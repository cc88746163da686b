"""Prints the plan for `fma check`: what each model is, what it takes, and which fit together."""

from collections.abc import Iterator, Mapping

from rich.table import Table
from rich.text import Text

from fma_ray.capacity import needs, together
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.cli.local_plan import LocalPlan
from fma_ray.cli.terminal import out, print_note, printable
from fma_ray.config import Config
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import PlannedShare, Share
from fma_ray.units import format_bytes, format_names, plural

_COLUMNS = ("MODEL", "KIND", "ENGINE", "SHARE", "CONTEXT", "HOST MEMORY")
_UNKNOWN = "unknown"
_MAX_NAMED = 6
_MAX_COMBINATIONS = 10


def print_plan(config: Config, plan: LocalPlan) -> None:
    """Print a table for each kind of device, and say which of its models can be awake together."""
    for pool in plan.pools if config.models else ():
        planned = {name: plan.shares[name][pool.capacity] for name in config.models}
        table = Table(box=None, pad_edge=False)
        for title in _COLUMNS:
            table.add_column(title, overflow="fold")
        for name, model in config.models.items():
            profile, share, driver = plan.profiles[name], planned[name].share, plan.drivers[name]
            is_sized_by_share = pool.memory.on_gpu or model.has_auto_share
            cells = (
                name,
                profile.kind or _UNKNOWN,
                driver.name,
                _share_text(share, pool),
                _context_text(profile, share, pool) if is_sized_by_share else _at_most(profile),
                _host_memory_text(profile, share, pool, can_sleep=driver.can_sleep),
            )
            table.add_row(*(Text(printable(cell)) for cell in cells))
        out.print(f"\nThe plan for {_describe(pool)}:")
        out.print(table)
        for line in _together_lines(config, planned, pool):
            out.print(printable(line))
        for name, each in planned.items():
            if plan.drivers[
                name
            ].can_sleep:  # llama-server leaves what does not fit in host memory.
                _warn_if_too_small(name, plan.profiles[name], each.share, pool)


def _warn_if_too_small(name: str, profile: ModelProfile, share: Share, pool: DevicePool) -> None:
    """Warn if the share has no room for a cache, or for the context that the flags set."""
    needed = needs.bytes_for(profile, pool.memory, tokens=1, devices=share.devices)
    if pool.memory.on_gpu and profile.weight_bytes and needed > pool.bytes_of(share):
        print_note(
            f"{name} may not start: it needs about {format_bytes(needed)} of a GPU, and has "
            f"{format_bytes(pool.bytes_of(share))}."
        )


def _describe(pool: DevicePool) -> str:
    noun = "GPU" if pool.memory.on_gpu else "CPU slot"
    each = " each" if pool.count > 1 else ""
    kind = f" ({pool.capacity.name})" if pool.memory.on_gpu and pool.capacity.name else ""
    usable = format_bytes(pool.memory.usable_bytes)
    return f"{plural(pool.count, noun)}{kind}, with {usable}{each} for awake engines"


def _share_text(share: Share, pool: DevicePool) -> str:
    if pool.memory.on_gpu:
        return format_bytes(pool.bytes_of(share)) if share.fraction else str(share)
    return share.text_on("cpu")


def _context_text(profile: ModelProfile, share: Share, pool: DevicePool) -> str:
    if not profile.weight_bytes:
        return _at_most(profile)
    context = needs.context_of(profile, pool.memory, pool.bytes_of(share), share.devices)
    is_whole = context == profile.max_model_len
    text = str(context or _UNKNOWN) if is_whole else f"{context} of {profile.max_model_len}"
    least_bytes = needs.bytes_for(profile, pool.memory, profile.least_model_len, share.devices)
    leaves_layers = profile.least_model_len and least_bytes > pool.bytes_of(share)
    return f"{text}, with layers on the CPU" if leaves_layers else text


def _at_most(profile: ModelProfile) -> str:
    """Describe a context that the engine may lower by an amount that the plan does not know."""
    length = profile.max_model_len
    is_certain = profile.is_length_fixed or not profile.cache.sequence_bytes(1)
    return _UNKNOWN if length is None else str(length) if is_certain else f"up to {length}"


def _host_memory_text(
    profile: ModelProfile, share: Share, pool: DevicePool, *, can_sleep: bool
) -> str:
    """On a CPU this is all that an awake engine takes. On a GPU it is a sleeper's weight image."""
    if not profile.weight_bytes:
        return _UNKNOWN
    if pool.memory.on_gpu:
        return format_bytes(profile.weight_bytes) if can_sleep else "none"
    cache = needs.cache_bytes_in(profile, pool.memory, pool.bytes_of(share))
    return format_bytes(needs.fixed_bytes(profile, pool.memory) + cache)


def _together_lines(
    config: Config, planned: Mapping[str, PlannedShare], pool: DevicePool
) -> Iterator[str]:
    if len(planned) < 2:
        return
    copies = {name: max(model.replicas.min, 1) for name, model in config.models.items()}
    if together.all_fit(planned, copies, pool):
        yield "All of the models can be awake together."
        return
    yield "They cannot all be awake together. A device has room for one of these lines at a time:"
    found = together.combinations(planned, pool)
    for combination in found[:_MAX_COMBINATIONS]:
        names = format_names(combination.one_of, _MAX_NAMED)
        first = f"one of {names}" if len(combination.one_of) > 1 else names
        beside = format_names(combination.beside, _MAX_NAMED)
        yield f"  {first}, together with {beside}" if beside else f"  {first}, alone"
    if len(found) > _MAX_COMBINATIONS:
        yield f"  and {len(found) - _MAX_COMBINATIONS} more"

"""Taking turns: whose demand comes first, who makes room for it, and when."""

from collections.abc import Collection, Iterable

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.lifecycle import COMING, GOING
from fma_ray.scheduling.state import FIRM, Demand, Engine

# A busy engine keeps admitting for this many times the cost of the switch that would end its turn.
TURN_FACTOR = 2.0
# Growth, preloads and copies displace only an engine that has been idle for this long.
QUIET_S = 2.0
# A spare copy's start gives way to any request, unless only this part of it is left.
NEARLY_STARTED = 0.2


def precedence(demand: Demand, now_s: float) -> tuple[int, float, float]:
    """Once overdue, a demand is passed by nobody who became overdue later."""
    if demand.purpose not in FIRM:
        return 2, 0, demand.opened_s
    since_s, policy = demand.since_s, demand.model.policy
    if now_s >= since_s + policy.max_wait_s:
        return 0, 0, since_s + policy.max_wait_s
    return 1, -policy.priority, since_s


def gives_way_at_s(engine: Engine, rival: Demand, now_s: float) -> float:
    """When `engine` closes its gate for `rival`, unless it runs out of requests before."""
    if engine.state in GOING or engine.goal or engine.spare:
        return now_s
    if engine.state is EngineState.AWAKE and not engine.load(now_s):
        return now_s
    own, theirs = engine.model.policy.priority, rival.model.policy.priority
    if own != theirs:
        return now_s if own < theirs else rival.deadline_s
    switch_s = engine.model.history.cost_s[EngineState.SLEEPING] + rival.arrival_s
    began_s = (
        now_s if engine.state in (EngineState.STARTING, EngineState.WAKING) else engine.turn_began_s
    )
    # From the rival's arrival, if that is later. A model that has long been awake often falls idle
    # meanwhile, and then none of its requests is shut out. In simulation that lowered the p99 wait.
    return min(max(began_s, rival.since_s) + TURN_FACTOR * switch_s, rival.deadline_s)


def copy_gives_way_at_s(copy: Engine, rival: Demand) -> float:
    start_s = copy.model.history.cost_s[EngineState.STARTING]
    patience_s = min(start_s * NEARLY_STARTED, rival.model.policy.max_wait_s)
    nearly = copy.since_s + start_s < rival.since_s + patience_s
    return rival.since_s + patience_s if nearly else rival.since_s


def is_quiet(engine: Engine, now_s: float) -> bool:
    long_idle = engine.state is EngineState.AWAKE and now_s >= engine.used_at_s + QUIET_S
    return (long_idle or engine.state in GOING) and not engine.load(now_s)


def in_the_way(
    holders: Iterable[Engine], lacking: int, now_s: float, leaving: Collection[Engine] = ()
) -> list[Engine] | None:
    """The engines that free `lacking` with the least harm. None if they all would not."""
    if lacking <= 0:
        return []

    def reluctance(engine: Engine) -> tuple[float, ...]:
        load = engine.load(now_s)
        return (
            not (engine.state in GOING or engine.goal or engine.spare or engine in leaving),
            engine.state in COMING,
            load > 0,
            engine.model.policy.priority,
            sum(other.serving for other in engine.model.engines) < 2,
            engine.turn_began_s if load else engine.used_at_s,
        )

    chosen = []
    for engine in sorted((engine for engine in holders if not engine.pinned), key=reluctance):
        chosen.append(engine)
        if (lacking := lacking - engine.share_bytes) <= 0:
            break
    else:
        return None
    for engine in chosen[-2::-1]:  # A large one at the end may make small ones needless.
        if lacking + engine.share_bytes <= 0:
            lacking += engine.share_bytes
            chosen.remove(engine)
    return chosen

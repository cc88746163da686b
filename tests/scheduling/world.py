"""A scheduler in a small cluster, for tests that state a situation and the actions it calls for.

There are no mocks, and time passes only in `World.advance`. Each method sends an event and returns
the resulting actions as lines, such as "sleep a" or "admit b1 to b (hot)". Names follow a pattern:

- Models are the letters a to l. A request is named for its model: a1, a2.
- The first launcher is "main", on the node "n", and its devices are d0, d1 and so on. Another
  launcher's devices are named for it: x0, x1.
- An engine that is there from the beginning is named for its model, and a further one of that
  model for its device too: a, a@d1. The scheduler names those that it starts: e1, e2.
"""

from collections import Counter
from dataclasses import replace

from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import (
    AfterDrain,
    DiscoveredEngine,
    Drain,
    EngineSlept,
    EngineState,
    EngineStats,
    StartKind,
)
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.protocol.shares import DeviceCapacity, PlannedShare
from fma_ray.protocol.swap import SwapOptions
from fma_ray.scheduling import ModelPolicy, Scheduler, SleeperLimits, actions, events

GIB = 2**30
TIME_SLICE_S = 4  # Until a switch has been measured.
BROKEN = FmaError("engine_start_failed", "broken")


def policy(gpu="1", **fields):
    return ModelPolicy(share=parse_share(str(gpu)), **fields)


def auto(gpu="1", place=None, capacity=None, **fields):
    """Return the policy of a model with `gpu: auto`, for which the plan has this share."""
    planned = {capacity or DeviceCapacity(): PlannedShare(parse_share(str(gpu)), place)}
    return ModelPolicy(has_auto_share=True, planned=planned, **fields)


class World:
    """A scheduler that has finished its initial sync, with one launcher.

    Each positional argument is a device, written as the models that have engines on it. Capitals
    are awake: `World("Ab", "")` has a awake and b asleep on d0, and nothing on d1. A keyword that
    is a letter gives that model's policy. The other keywords are those of `join`.
    """

    def __init__(self, *devices, limits=None, **keywords):
        policies = {key: value for key, value in keywords.items() if len(key) == 1}
        hardware = {key: value for key, value in keywords.items() if len(key) > 1}
        self.scheduler = Scheduler(limits or SleeperLimits(standby_replicas=False))
        self.queries = self.scheduler.queries
        self.now_s = 1000.0
        self.policies = dict.fromkeys("abcdefghijkl", ModelPolicy()) | policies
        self.last_actions = []
        self.logged = {}  # By engine, its last line in the event log.
        self.routes = {}
        self.memory = {}  # By engine, what it held when it was discovered.
        self._operations = []  # The actions whose outcomes `finish_all` has yet to send.
        self._tickets = Counter()
        self._manual_waiters = set()
        self._unticketed_requests = {}
        self.send(events.ModelsConfigured(self.policies))
        self.join("main", "n", *devices or [""], **hardware)
        self.at_boot = self.send(events.InitialSyncDone())

    @property
    def private_state(self):
        """The scheduler's own state, for a set-up that events could reach only by a long way."""
        return self.scheduler._state

    def send(self, event):
        """Send an event, and the ticks that are then due."""
        self._operations = [op for op in self._operations if not _is_outcome_of(op, event)]
        self.last_actions = list(self.scheduler.handle(event, self.now_s))
        while self.scheduler.next_tick_s <= self.now_s:
            self.last_actions += self.scheduler.handle(events.Tick(), self.now_s)
        for action in self.last_actions:
            self._remember(action)
        return [line for line in map(_describe, self.last_actions) if line]

    def advance(self, seconds):
        """Let time pass, and fire each timer at its own time."""
        lines = []
        until_s = self.now_s + seconds
        while self.scheduler.next_tick_s <= until_s:
            self.now_s = self.scheduler.next_tick_s
            lines += self.send(events.Tick())
        self.now_s = until_s
        return lines

    def join(
        self, launcher, node, *devices, capacity=None, memory=None, host_budget=None, disk_budget=0
    ):
        """Add a launcher. `memory` gives what each model's engines hold when asleep."""
        prefix = "d" if launcher == "main" else launcher
        letters = {f"{prefix}{index}": models for index, models in enumerate(devices)}
        capacity = capacity or DeviceCapacity()
        engines = self._discover(letters, capacity, memory or {})
        self.memory |= {engine.engine: engine.memory for engine in engines}
        return self.send(
            events.LauncherJoined(
                launcher=launcher,
                node=node,
                capacities=dict.fromkeys(letters, capacity),
                engines=engines,
                host_budget_bytes=host_budget,
                disk_budget_bytes=disk_budget,
            )
        )

    def configure(self, **policies):
        """Change these models' policies. None removes a model."""
        self.policies = {name: new for name, new in (self.policies | policies).items() if new}
        return self.send(events.ModelsConfigured(self.policies))

    def request(self, waiter, *, manual=False, device_wait_s=0):
        if manual:
            self._manual_waiters.add(waiter)
        model = waiter[0]
        return self.send(events.ModelRequested(waiter, model, manual, device_wait_s))

    def request_and_fetch(self, waiter, launcher="main"):
        """Request a model that has to be started, and return what follows its download."""
        model = waiter[0]
        assert self.request(waiter) == [f"fetch {model} on {launcher}"]
        return self.fetched(model, launcher)

    def serve(self, model):
        """Request a model, and return all that follows until the request has ended."""
        return self.request(model) + self.finish_all()

    def finish_all(self):
        """Have every operation succeed and every request end at once, until nothing is left."""
        lines = []
        while self._operations:
            match self._operations.pop(0):
                case actions.Fetch(model=model, launcher=launcher):
                    lines += self.fetched(model, launcher)
                case actions.Start() | actions.Wake() | actions.ReopenGate() as opening:
                    lines += self.ready(opening.engine)
                case actions.Admit(engine=engine):
                    lines += self.set_load(engine, 0)
                case actions.Sleep(engine=engine):
                    lines += self.slept(engine)
                case actions.Stop(engine=engine):
                    lines += self.exited(engine)
        return lines

    def command(self, model, target):
        """Order a model to sleep or stop. The command's waiter is called "command"."""
        return self.send(events.AdminCommand("command", model, target))

    def fetched(self, model, launcher="main", **outcome):
        return self.send(events.FetchFinished(launcher, model, **outcome))

    def ready(self, engine, start="hot", memory=None, group=None):
        self._tickets[engine] = 0
        return self.send(events.EngineReady(engine, StartKind(start), memory, group))

    def slept(self, engine, memory=None, paused=0):
        stats = self.stats(engine, paused, pausable=paused) if paused else None
        return self.send(EngineSlept(engine, memory or SleeperMemory(), stats))

    def exited(self, engine, error=None):
        return self.send(events.EngineExited(engine, error))

    def set_load(self, engine, in_flight, arrivals=0, **fields):
        """Report the engine's stats, after `arrivals` unticketed requests and all others."""
        if engine not in self._unticketed_requests:  # Arrivals count from an engine's first stats.
            self._unticketed_requests[engine] = 0
            self.send(EngineStats(engine))
        self._unticketed_requests[engine] += arrivals
        return self.send(self.stats(engine, in_flight, **fields))

    def stats(self, engine, in_flight, **fields):
        unticketed = self._unticketed_requests.get(engine, 0)
        return EngineStats(engine, in_flight, self._tickets[engine], unticketed, **fields)

    def why_waiting(self, model):
        return self.queries.model(model).why_waiting

    def reservation(self, reservation):
        return next((view for view in self.queries.reservations() if view.id == reservation), None)

    def _discover(self, letters_by_device, capacity, memory):
        engines = {}
        for device, letters in letters_by_device.items():
            for letter in letters:
                model = letter.lower()
                share = self.policies[model].share_on(capacity)
                first = engines.get(model)
                if first and share.devices > 1:  # It is one engine on several devices.
                    engines[model] = replace(first, devices=(*first.devices, device))
                    continue
                name = f"{model}@{device}" if first or self.queries.has_engine(model) else model
                engines[name] = DiscoveredEngine(
                    engine=name,
                    model=model,
                    devices=(device,),
                    state=EngineState.AWAKE if letter.isupper() else EngineState.ASLEEP,
                    share=share,
                    memory=memory.get(model, SleeperMemory()),
                )
        return tuple(engines.values())

    def _remember(self, action):
        self._operations.append(action)
        match action:
            case actions.PublishRoutes():
                self.routes[action.model] = action.engines
            case actions.RecordEvent():
                self.logged[action.engine] = f"{action.kind}: {action.reason}"
            case actions.Admit() if action.waiter not in self._manual_waiters:
                self._tickets[action.engine] += 1


def _is_outcome_of(action, event):
    match action, event:
        case actions.Fetch(), events.FetchFinished():
            return action.model == event.model
        case (
            (actions.Start() | actions.Wake() | actions.ReopenGate(), events.EngineReady())
            | (actions.Sleep(), EngineSlept())
            | (actions.Stop(), events.EngineExited())
        ):
            return action.engine == event.engine
    return False


def _describe(action):
    """Return an action's line. Routes and the event log have none: `World` keeps them apart."""
    match action:
        case actions.Fetch():
            return f"fetch {action.model} on {action.launcher}"
        case actions.CancelFetch():
            return f"cancel fetch of {action.model} on {action.launcher}"
        case actions.Start():
            return f"start {action.model} as {action.engine} on {','.join(action.devices)}"
        case actions.Wake():
            return f"wake {action.engine}"
        case actions.Swap(options=SwapOptions(wake=False)):
            return f"hand {action.engine} to {action.model}"
        case actions.Swap(options=options):
            tier = " on disk" if options.tier is Tier.DISK else ""
            dropping = "" if options.keep_previous else ", dropping its image"
            return f"swap {action.engine} to {action.model}{tier}{dropping}"
        case actions.DropImage(revision=(model, _)):
            return f"drop {model} from {action.engine}"
        case actions.CloseGate():
            return f"drain {action.engine}"
        case actions.ReopenGate():
            return f"reopen {action.engine}"
        case actions.Sleep(drain=Drain(then=AfterDrain.PAUSE)):
            return f"pause {action.engine}"
        case actions.Sleep(swap_follows=True):
            return f"empty {action.engine}"
        case actions.Sleep(tier=Tier.DISK):
            return f"sleep {action.engine} to disk"
        case actions.Sleep():
            return f"sleep {action.engine}"
        case actions.MoveImage():
            return f"move {action.engine} to {action.tier}"
        case actions.Stop():
            return f"stop {action.engine}"
        case actions.Admit():
            return f"admit {action.waiter} to {action.engine} ({action.start})"
        case actions.ConfirmCommand():
            return f"confirm {action.waiter}"
        case actions.Reject():
            return f"reject {action.waiter}: {action.error.message}"
    return None

"""A scheduler with one host, `h`, whose actions read as short lines. No mocks, clock or cluster."""

from dataclasses import replace

from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import DiscoveredEngine, EngineState, EngineStats
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import ModelPolicy, Scheduler, SleeperLimits, actions, events

GIB = 2**30
TURN_S = 4  # Until a switch has been measured.
BROKEN = FmaError("engine_start_failed", "broken")


def policy(gpu="1", **fields):
    return ModelPolicy(share=parse_share(str(gpu)), **fields)


class World:
    """Each argument is a device, d0 and on, with its engines: capitals are awake.

    Models are letters. An engine is named for its model, and a further copy for its device too.
    Keywords that are letters give those models' policies.
    """

    def __init__(
        self,
        *devices,
        capacity=None,
        memory=None,
        host_budget=None,
        disk_budget=0,
        limits=None,
        **policies,
    ):
        self.core, self.now_s = Scheduler(limits or SleeperLimits(spare_copies=False)), 1000.0
        self.policies = dict.fromkeys("abcdefghijkl", ModelPolicy()) | policies
        self.raw, self.notes, self.routes, self.direct = [], {}, {}, {}
        self(events.ModelsConfigured(self.policies))
        self.join(
            "h",
            "n",
            *devices or [""],
            capacity=capacity,
            memory=memory,
            host_budget=host_budget,
            disk_budget=disk_budget,
        )
        self.at_boot = self(events.InitialSyncDone())

    def join(
        self, launcher, node, *devices, capacity=None, memory=None, host_budget=None, disk_budget=0
    ):
        prefix, found = "d" if launcher == "h" else launcher, {}
        for index, letters in enumerate(devices):
            for letter in letters:
                model, device = letter.lower(), f"{prefix}{index}"
                share, known = self.policies[model].share, found.get(model)
                if known and share.devices > 1:
                    found[model] = replace(known, devices=(*known.devices, device))
                    continue
                name = f"{model}@{device}" if known or model in self.core.books.engines else model
                state = EngineState.AWAKE if letter.isupper() else EngineState.ASLEEP
                held = (memory or {}).get(model, SleeperMemory())
                found[name] = DiscoveredEngine(
                    engine=name,
                    model=model,
                    devices=(device,),
                    state=state,
                    revision="",
                    share=share,
                    memory=held,
                )
        capacities = {
            f"{prefix}{index}": capacity or DeviceCapacity() for index in range(len(devices))
        }
        joined = events.LauncherJoined(
            launcher, node, capacities, tuple(found.values()), host_budget
        )
        return self(replace(joined, disk_budget_bytes=disk_budget))

    def __call__(self, event):
        self.raw = list(self.core.handle(event, self.now_s))
        while self.core.next_tick_s <= self.now_s:
            self.raw += self.core.handle(events.Tick(), self.now_s)
        return [line for action in self.raw if (line := self._line(action))]

    def ask(self, waiter, **options):
        """A waiter is named for its model: a1, a2."""
        return self(events.ModelRequested(waiter, waiter[0], **options))

    def fetched(self, waiter, launcher="h"):
        assert self.ask(waiter) == [f"fetch {waiter[0]} on {launcher}"]
        return self(events.FetchFinished(launcher, waiter[0]))

    def awoke(self, engine, start="hot"):
        return self(events.EngineReady(engine, start))

    def slept(self, engine, *memory):
        return self(events.EngineSlept(engine, SleeperMemory(*memory)))

    def load(self, engine, in_flight, arrivals=0):
        """Everyone with a ticket has arrived."""
        if engine not in self.direct:
            self(EngineStats(engine))
        self.direct[engine] = self.direct.get(engine, 0) + arrivals
        tickets = self.core.books.engines[engine].tickets
        return self(EngineStats(engine, in_flight, tickets, self.direct[engine]))

    def wait(self, seconds):
        lines, until_s = [], self.now_s + seconds
        while self.core.next_tick_s <= until_s:
            self.now_s = self.core.next_tick_s
            lines += self(events.Tick())
        self.now_s = until_s
        return lines

    def configure(self, **changes):
        self.policies = {name: p for name, p in (self.policies | changes).items() if p}
        return self(events.ModelsConfigured(self.policies))

    def why_waiting(self, model):
        return self.core.books.models[model].demand.why_waiting

    def _line(self, action):
        verb = type(action).__name__.lower()
        match action:
            case actions.PublishRoutes(model, engines):
                self.routes[model] = engines
            case actions.RecordEvent(_, engine, _, kind, reason):
                self.notes[engine] = f"{kind}: {reason}"
            case actions.Fetch(launcher, model) | actions.CancelFetch(launcher, model):
                return f"{verb} {model} on {launcher}"
            case actions.Start(_, engine, model, devices):
                return f"start {model} as {engine} on {','.join(devices)}"
            case actions.MoveImage(_, engine, tier) | actions.Sleep(_, engine, _, "disk" as tier):
                return f"{verb} {engine} to {tier}"
            case actions.Admit(waiter, engine, start):
                return f"grant {waiter} {engine} {start}"
            case actions.ConfirmCommand(waiter):
                return f"confirm {waiter}"
            case actions.Reject(waiter, error):
                return f"refuse {waiter}: {error.message}"
            case _:
                return f"{verb} {action.engine}"
        return None

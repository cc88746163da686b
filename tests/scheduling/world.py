"""A scheduler with one host, `h`, whose actions read as short lines. No mocks, clock or cluster."""

from dataclasses import replace

from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.policy import Limits, Policy
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.scheduling.shares import Card

GIB = 2**30
TURN_S = 4  # Until a switch has been measured.
BROKEN = FmaError("engine_start_failed", "broken")


def policy(gpu="1", **fields):
    return Policy(share=parse_share(str(gpu)), **fields)


class World:
    """Each argument is a device, d0 and on, with its engines: capitals are awake.

    Models are letters. An engine is named for its model, and a further copy for its device too.
    Keywords that are letters give those models' policies.
    """

    def __init__(
        self,
        *devices,
        card=None,
        memory=None,
        host_budget=None,
        disk_budget=0,
        limits=None,
        **policies,
    ):
        self.core, self.now_s = Scheduler(limits or Limits(spare_copies=False)), 1000.0
        self.policies = dict.fromkeys("abcdefghijkl", Policy()) | policies
        self.raw, self.notes, self.routes, self.direct = [], {}, {}, {}
        self(events.Configured(self.policies))
        self.join(
            "h",
            "n",
            *devices or [""],
            card=card,
            memory=memory,
            host_budget=host_budget,
            disk_budget=disk_budget,
        )
        self.at_boot = self(events.Surveyed())

    def join(self, host, node, *devices, card=None, memory=None, host_budget=None, disk_budget=0):
        prefix, found = "d" if host == "h" else host, {}
        for index, letters in enumerate(devices):
            for letter in letters:
                model, device = letter.lower(), f"{prefix}{index}"
                share, known = self.policies[model].share, found.get(model)
                if known and share.devices > 1:
                    found[model] = replace(known, devices=(*known.devices, device))
                    continue
                name = f"{model}@{device}" if known or model in self.core.books.engines else model
                phase = Phase.AWAKE if letter.isupper() else Phase.ASLEEP
                held = (memory or {}).get(model, events.Memory())
                found[name] = events.Found(name, model, (device,), phase, "", share, held)
        cards = {f"{prefix}{index}": card or Card() for index in range(len(devices))}
        joined = events.HostJoined(host, node, cards, tuple(found.values()), host_budget)
        return self(replace(joined, disk_budget_bytes=disk_budget))

    def __call__(self, event):
        self.raw = list(self.core.handle(event, self.now_s))
        while self.core.next_tick_s <= self.now_s:
            self.raw += self.core.handle(events.Tick(), self.now_s)
        return [line for action in self.raw if (line := self._line(action))]

    def ask(self, waiter, **options):
        """A waiter is named for its model: a1, a2."""
        return self(events.Requested(waiter, waiter[0], **options))

    def fetched(self, waiter, host="h"):
        assert self.ask(waiter) == [f"fetch {waiter[0]} on {host}"]
        return self(events.Fetched(host, waiter[0]))

    def awoke(self, engine, start="hot"):
        return self(events.Awoke(engine, start))

    def slept(self, engine, *memory):
        return self(events.Slept(engine, events.Memory(*memory)))

    def load(self, engine, in_flight, arrivals=0):
        """Everyone with a ticket has arrived."""
        if engine not in self.direct:
            self(events.Reading(engine))
        self.direct[engine] = self.direct.get(engine, 0) + arrivals
        tickets = self.core.books.engines[engine].tickets
        return self(events.Reading(engine, in_flight, tickets, self.direct[engine]))

    def wait(self, seconds):
        lines, until_s = [], self.now_s + seconds
        while self.core.next_tick_s <= until_s:
            self.now_s = self.core.next_tick_s
            lines += self(events.Tick())
        self.now_s = until_s
        return lines

    def configure(self, **changes):
        self.policies = {name: p for name, p in (self.policies | changes).items() if p}
        return self(events.Configured(self.policies))

    def why_waiting(self, model):
        return self.core.books.models[model].demand.why_waiting

    def _line(self, action):
        verb = type(action).__name__.lower()
        match action:
            case actions.Publish(model, engines):
                self.routes[model] = engines
            case actions.Note(_, engine, _, kind, reason):
                self.notes[engine] = f"{kind}: {reason}"
            case actions.Fetch(host, model) | actions.Abandon(host, model):
                return f"{verb} {model} on {host}"
            case actions.Start(_, engine, model, devices):
                return f"start {model} as {engine} on {','.join(devices)}"
            case actions.Transfer(_, engine, tier) | actions.Sleep(_, engine, _, "disk" as tier):
                return f"{verb} {engine} to {tier}"
            case actions.Grant(waiter, engine, start):
                return f"grant {waiter} {engine} {start}"
            case actions.Confirm(waiter):
                return f"confirm {waiter}"
            case actions.Refuse(waiter, error):
                return f"refuse {waiter}: {error.message}"
            case _:
                return f"{verb} {action.engine}"
        return None

"""What has to hold before `fma apply` changes anything."""

import asyncio

from fma_ray.config import Config, ConfigError, fit
from fma_ray.controller.hosts import Hosts
from fma_ray.errors import FmaError
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.events import HostJoined
from fma_ray.status import Change

_UNCHANGED = "Nothing was changed."


async def check(
    old: Config, new: Config, changes: list[Change], books: Books, hosts: Hosts
) -> None:
    await hosts.await_all()
    fresh = {c.model: new.models[c.model] for c in changes if c.kind in ("add", "replace")}
    answers = (await hosts.ask_all(lambda host: host.weights(fresh))).values()
    weights = {name: model.weight_bytes for name, model in books.models.items()}
    weights |= {name: max((found[name] or 0 for found in answers), default=0) for name in fresh}
    problems = [
        f"{name}: no launcher's node has the folder {model.model}."
        for name, model in fresh.items()
        if answers and all(found[name] is None for found in answers)
    ]
    owned = [
        HostJoined(member.id, member.node, member.cards(new.budgets))
        for member in hosts.members.values()
        if not member.site.borrowed
    ]

    def misfits(config: Config) -> list[str]:
        return (
            fit.on_hosts(config, weights, owned) if owned else fit.on_any_machine(config, weights)
        )

    if now := await asyncio.to_thread(misfits, new):
        # A node that is down may leave an unchanged model without room. That is not this change's.
        before = await asyncio.to_thread(misfits, old)
        problems += [problem for problem in now if problem not in before]
    if problems:
        raise ConfigError("\n".join([*problems, _UNCHANGED]))


async def download(old: Config, new: Config, books: Books, hosts: Hosts) -> None:
    """A model that serves is not given up for a mistyped name, and serves meanwhile."""
    for name, model in new.models.items():
        was = old.models.get(name)
        moved = was and (was.model, was.engine) != (model.model, model.engine)
        if moved and (engines := books.models[name].engines):
            try:
                await hosts.members[engines[0].host].host.fetch(name, model)
            except FmaError as error:
                raise ConfigError(f"{error}\n{_UNCHANGED}") from None

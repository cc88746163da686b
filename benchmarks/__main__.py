"""Run the benchmarks that are named, or all. Exit with 1 when a target is missed."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import uvloop

from benchmarks import (
    adapters,
    agreement,
    batching,
    bridge,
    core_speed,
    crowd,
    fine_tunes,
    gateways,
    gguf_router,
    keys_and_records,
    overhead,
    pause,
    rag,
    request_log,
    sleepers,
    starts,
    waits,
)
from benchmarks.chaos import suite as chaos
from benchmarks.figure import COLUMNS, Figure, table
from benchmarks.race import suite as race
from fma_ray import FmaError


async def _gpu_switch(_: Path) -> AsyncIterator[Figure | str]:
    from benchmarks import (
        gpu_switch,  # It imports torch, which would add to the memory of the other suites.
    )

    try:
        for figure in gpu_switch.on_first_gpu():
            yield figure
    except FmaError as error:
        yield f"gpu-switch has not run. {error}"


# Besides figures, a suite may yield text to print below them.
SUITES: dict[str, Callable[[Path], AsyncIterator[Figure | str]]] = {
    "race": race.measure,
    "starts": starts.measure,
    "sleepers": sleepers.measure,
    "pause": pause.measure,
    "fine-tunes": fine_tunes.measure,
    "adapters": adapters.measure,
    "gguf": gguf_router.measure,
    "rag": rag.measure,
    "batching": batching.measure,
    "overhead": overhead.measure,
    "keys": keys_and_records.measure,
    "request-log": request_log.measure,
    "crowd": crowd.measure,
    "gateways": gateways.measure,
    "waits": waits.measure,
    "core": core_speed.measure,
    "agreement": agreement.measure,
    "bridge": bridge.measure,
    "chaos": chaos.measure,
    "gpu-switch": _gpu_switch,  # Last, since this process keeps its CUDA context afterwards.
}


async def main(names: list[str]) -> int:
    if unknown := set(names) - SUITES.keys():
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(SUITES)}.")
    print(f"On {len(os.sched_getaffinity(0))} CPU cores.\n\n{table(COLUMNS)}", flush=True)
    missed, notes = False, []
    for name in names or SUITES:
        with tempfile.TemporaryDirectory(prefix="fma-bench-") as directory:
            async for found in SUITES[name](Path(directory)):
                if isinstance(found, Figure):
                    print(found, flush=True)
                    missed |= not found.met
                else:
                    notes.append(found)
    print("", *notes, sep="\n\n")
    return int(missed)


sys.exit(uvloop.run(main(sys.argv[1:])))

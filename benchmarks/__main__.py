"""Run the benchmarks that are named, or all. Exit with 1 when a target is missed."""

import os
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import agreement, bridge, core_speed, overhead, starts, waits

SUITES = {
    "overhead": overhead.measure,
    "starts": starts.measure,
    "waits": waits.measure,
    "core": core_speed.measure,
    "agreement": agreement.measure,
    "bridge": bridge.measure,
}


async def main(names: list[str]) -> int:
    if unknown := set(names) - SUITES.keys():
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(SUITES)}.")
    print(f"On {len(os.sched_getaffinity(0))} CPU cores.\n")
    print("| Measure | fma-ray | Baseline | Result | Target | |\n|-|-|-|-|-|-|", flush=True)
    missed = 0
    for name in names or SUITES:
        with tempfile.TemporaryDirectory(prefix="fma-bench-") as folder:
            async for f in SUITES[name](Path(folder)):
                result, target = f"{f.value:.3g}{f.unit}", f"{f.bound} {f.target:g}{f.unit}"
                cells = (
                    f.measure,
                    f.ours,
                    f.baseline,
                    result,
                    target,
                    "met" if f.met else "MISSED",
                )
                print(f"| {' | '.join(cells)} |", flush=True)
                missed += not f.met
    return int(missed > 0)


sys.exit(uvloop.run(main(sys.argv[1:])))

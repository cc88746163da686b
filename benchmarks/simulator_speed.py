"""Time `fma simulate` against the first release's, which this takes from the git history."""

import csv
import os
import resource
import subprocess
import sys
from pathlib import Path

import yaml

from benchmarks import bursty
from benchmarks.figure import Figure, Target
from testkit.processes import ROOT

_RELEASE = "269bbe1"
_RUN_CLI = "from fma_ray.cli.main import main; main()"


def compare(directory: Path) -> Figure:
    """Simulate weeks of sparse traffic with both, for more models than can sleep."""
    traffic = bursty.FAMILY["sparse"]
    requests = bursty.generate(traffic, seed=0)
    config, trace = directory / "sparse.yaml", directory / "sparse.csv"
    models = {name: {"model": f"org/{name}", "gpu": 1, "preload": True} for name in traffic.names}
    config.write_text(yaml.safe_dump({"models": models}))
    with trace.open("w", newline="") as file:
        csv.writer(file).writerows([("time", "model", "duration"), *requests])
    gpus = str(bursty.gpus_for(requests))
    arguments = ["simulate", str(config), "--trace", str(trace), "--gpus", gpus, "--json"]

    archive = ["git", "archive", "--prefix=release/", _RELEASE]
    files = subprocess.check_output(archive, cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", directory], input=files, check=True)
    ours_s = _cpu_s(ROOT, ["-m", "fma_ray", *arguments])
    release_s = _cpu_s(directory / "release", ["-c", _RUN_CLI, *arguments])
    return Figure(
        measure=f"CPU time of fma simulate for {len(requests):,} requests, against the release",
        ours=f"{ours_s:.1f} s",
        baseline=f"{release_s:.1f} s",
        value=release_s / ours_s,
        target=Target.at_least(5, "x"),
    )


def _cpu_s(source: Path, arguments: list[str]) -> float:
    """Run Python on the code in `source`, and return the CPU time that it took."""

    def children_s() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before_s = children_s()
    env = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=source, env=env, stdout=subprocess.DEVNULL, check=True)
    return children_s() - before_s

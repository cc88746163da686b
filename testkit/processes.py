"""Running `fma serve` and other programs, for the tests and the benchmarks."""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

import psutil
import yaml

from fma_ray import FmaError, ports

ROOT = Path(__file__).parents[1]
FMA = Path(sys.executable).with_name("fma")
VLLM_PYTHON = ROOT / ".venv-vllm" / "bin" / "python"
LLAMA_SERVER = ROOT / ".llama.cpp" / "bin" / "llama-server"
INSTANT = "testkit.doubles.instant:InstantEngine"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Ray retitles an actor's process for each call. A launcher's dashboard tasks have their own names.
LAUNCHER_TITLE = r"ray::(LauncherActor|.+: \w+ on [CG]PU \d)"

T = TypeVar("T")

# Each worker of pytest-xdist has ports of its own, since a port is bound well after it is chosen.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_PORTS = range(20000, 32000)[_WORKER % _WORKERS :: _WORKERS]
_port_numbers = count(random.randrange(len(_PORTS)))
# For the servers that are started here, and for the clients in this process that look for tokens.
_state_home = tempfile.TemporaryDirectory(prefix="fma-test-state-")
os.environ["XDG_STATE_HOME"] = _state_home.name


def environment(**more: str) -> dict[str, str]:
    """Return a child's variables: with testkit importable, and without the user's settings."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("FMA_", "RAY_"))}
    return own | {"PYTHONPATH": str(ROOT), "PATH": path_with_llama_server()} | more


def path_with_llama_server() -> str:
    """Return a value for PATH that ends with the llama.cpp which `make test` installs."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(LLAMA_SERVER.parent)])


def unused_port() -> int:
    """Return a free port below the kernel's own range, so that no connection takes it first."""
    while True:
        with suppress(FmaError):
            return ports.free_port("127.0.0.1", _PORTS[next(_port_numbers) % len(_PORTS)])


def wait_for(condition: Callable[[], T], timeout_s: float = 60) -> T:
    """Poll `condition`, and return its first true value.

    The polls become rarer, because they take CPU from what is awaited.
    """
    began = time.monotonic()
    while not (value := condition()):
        if (waited_s := time.monotonic() - began) > timeout_s:
            raise TimeoutError(f"Still false after {timeout_s} s: {condition}")
        time.sleep(min(0.02 + waited_s / 20, 0.2))
    return value


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def title_of(process: psutil.Process) -> str:
    """Return a process's command line, or nothing if it has ended."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()).strip() if alive(process) else ""
    return ""


@dataclass
class Program:
    """A running child process, and the file that has its output."""

    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def config(self) -> Path:
        """The file that `serving` wrote."""
        return self.log.with_name("config.yaml")

    def tree(self) -> list[psutil.Process]:
        """Return the process and all of its descendants."""
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def find(self, title: str) -> psutil.Process:
        """Return the one process in the tree whose command line matches `title`."""
        [found] = [process for process in self.tree() if re.match(title, title_of(process))]
        return found

    def expect(self, pattern: str, timeout_s: float = 600) -> re.Match[str]:
        """Wait until the output matches `pattern`, and return the match."""

        def found() -> re.Match[str] | None:
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            if ended and not match:
                raise RuntimeError(f"It ended without saying {pattern!r}:\n{self.output}")
            return match

        match = wait_for(found, timeout_s)
        assert match is not None
        return match

    @property
    def url(self) -> str:
        return self.expect(r"OpenAI base URL +(\S+)/v1")[1]

    def interrupt(self) -> int:
        """Press Ctrl-C: a terminal signals the whole process group."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)


@contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str], cwd: Path | None = None
) -> Iterator[Program]:
    """Run a program in a session of its own. Afterwards, end it and all that it started."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    program = Program(process, log)
    try:
        yield program
    finally:
        if process.poll() is None:
            started = program.tree()
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            for started_process in started:
                with suppress(psutil.NoSuchProcess):
                    started_process.kill()
            process.wait()


@contextmanager
def serving(
    directory: Path,
    config: Mapping[str, object],
    *options: str,
    env: Mapping[str, str] | None = None,
) -> Iterator[Program]:
    """Run `fma serve` on a free port, and yield once it has said that it is ready."""
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    command: list[str | Path] = [FMA, "serve", path, "--port", "0", *options]
    with running(command, directory / "serve.log", env or environment(), directory) as program:
        program.expect("Try it")
        yield program

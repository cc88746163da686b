"""Ollama and llama.cpp's router as contestants, in their CPU builds from conda-forge.

Both keep their defaults, except that they load one model at a time, use every core, listen on
loopback, have a home directory of their own, and make no calls to the internet.
"""

import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from jinja2.sandbox import SandboxedEnvironment

from benchmarks.bench_setup import BenchSetup
from benchmarks.race import chat, gguf_file
from benchmarks.race.contestant import RunningContestant
from benchmarks.race.models import chat_template
from fma_ray import ports
from testkit.processes import LLAMA_SERVER, ROOT, running, unused_port

_OLLAMA = ROOT / ".peers/ollama/bin/ollama"
_GGUF_CACHE = ROOT / "build/gguf"
_THREADS = len(os.sched_getaffinity(0))


def prepare(bench: BenchSetup) -> dict[str, Path]:
    """Return each model's GGUF file. Exit with advice if a model has none."""
    files = {}
    for name, directory in bench.weights.items():
        try:
            files[name] = gguf_file.cached(name, Path(directory), _GGUF_CACHE)
        except gguf_file.UnsupportedModelError as error:
            advice = "Leave ollama and llama.cpp out with FMA_BENCH_CONTESTANTS."
            sys.exit(f"Model '{name}' cannot be converted to GGUF: {error}. {advice}")
    return files


@asynccontextmanager
async def ollama(
    bench: BenchSetup, settings: Mapping[str, str] | None = None
) -> AsyncIterator[RunningContestant]:
    _require(_OLLAMA)
    home, port = bench.directory / "ollama", unused_port()
    env = _private_environment(home) | {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_NO_CLOUD": "1",
        **(settings or {}),
    }
    command = [str(_OLLAMA), "serve"]
    # Importing the models is set-up, so it is done by an earlier run of the server.
    with running(command, home / "create.log", env) as server:
        server.expect("Listening on")
        for name, file in prepare(bench).items():
            template = chat_template(Path(bench.weights[name])) or ""
            (home / "Modelfile").write_text(modelfile(file, template))
            create = [str(_OLLAMA), "create", name]
            done = subprocess.run(create, env=env, cwd=home, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"Ollama could not import '{name}':\n{done.stderr[-2000:]}")
    async with _serving(bench, command, env, port) as contestant:
        yield contestant


@asynccontextmanager
async def llama_cpp(bench: BenchSetup) -> AsyncIterator[RunningContestant]:
    _require(LLAMA_SERVER)
    home, port = bench.directory / "llama.cpp", unused_port()
    env = _private_environment(home)
    (home / "models").mkdir()
    for name, file in prepare(bench).items():
        (home / "models" / f"{name}.gguf").symlink_to(file)
    command = [str(LLAMA_SERVER), "--models-dir", str(home / "models")]
    command += ["--models-max", "1", "--threads", str(_THREADS), "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    async with _serving(bench, command, env, port) as contestant:
        yield contestant


def modelfile(file: Path, jinja_template: str) -> str:
    """Return an Ollama Modelfile that wraps one question as the model's own template does.

    Ollama does not run Jinja. Left alone it picks a similar template, which drops the default
    system prompt and so has fewer tokens to compute.
    """
    renderer = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = renderer.from_string(jinja_template).render(
        messages=[{"role": "user", "content": "{{ .Prompt }}"}], add_generation_prompt=True
    )
    return f'FROM {file}\nTEMPLATE """{template}"""\nPARAMETER num_thread {_THREADS}\n'


def _require(program: Path) -> None:
    if not program.exists():
        sys.exit(f"{program.name} is not installed. `make bench` installs it.")


def _private_environment(home: Path) -> dict[str, str]:
    """Create `home`, and return an environment that has none of the user's settings or models."""
    home.mkdir()
    return {"HOME": str(home), "PATH": os.defpath}


@asynccontextmanager
async def _serving(
    bench: BenchSetup, command: list[str], env: Mapping[str, str], port: int
) -> AsyncIterator[RunningContestant]:
    url, began_at = ports.http_url("127.0.0.1", port), time.perf_counter()
    with running(command, Path(env["HOME"], "serve.log"), env) as server:
        answered_at = await chat.poll_first_token_at(url, next(iter(bench.weights)), server)
        yield RunningContestant(
            urls=dict.fromkeys(bench.weights, url), first_answer_s=answered_at - began_at
        )

"""The manual's examples are run as they stand, and print what their pages show.

They share one real `fma serve` of the demo config. Only its address differs from that in the pages.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

from fma_ray import Client
from testkit.processes import FMA, ROOT, Program, environment, running, wait_for
from tests.docs.output import missing_lines
from tests.docs.pages import code_blocks, examples, examples_in, tokens
from tests.engines.vllm_engine import ONE_THREAD

pytestmark = pytest.mark.slow

DEMO_CONFIG = "configs/demo.yaml"
SERVE_COMMAND = f"fma serve {DEMO_CONFIG}"
URL_IN_PAGES = "http://127.0.0.1:8000"


def run(command, directory, **variables):
    """Run a command as a reader with an activated environment would, and return its output."""
    env = environment(PATH=f"{FMA.parent}:{os.environ['PATH']}", **ONE_THREAD, **variables)
    done = subprocess.run(
        command,
        cwd=directory,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=480,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def assert_shows(shown, output):
    assert missing_lines(shown, output) == [], output


@dataclass(kw_only=True)
class Reader:
    """Follows a page from top to bottom, in the directory where the server runs."""

    server: Program
    client: Client
    directory: Path

    def follow(self, page):
        """Run the page's `console` and `python` blocks, and return the output of each command.

        A `text` block is the output of the Python before it. A `yaml` block that begins with a
        file's name in a comment is saved to that file.
        """
        outputs = []
        for block in (token for token in tokens(page) if token.type == "fence"):
            if block.info == "console":
                outputs += [self._run_example(example) for example in examples_in(block.content)]
            elif block.info == "python":
                outputs.append(self._run([sys.executable, "-c"], block.content))
            elif block.info == "text":
                assert_shows(block.content, outputs[-1])
            elif block.info == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", block.content)):
                (self.directory / named[1]).write_text(block.content)
        return outputs

    def _run_example(self, example):
        if example.command == SERVE_COMMAND:
            output = self.server.output
        else:
            output = self._run(["bash", "-c"], example.command)
        assert_shows(example.output, output)
        return output

    def _run(self, interpreter, text):
        # A person types slowly enough for the scheduler to learn that the last request has ended.
        wait_for(self._is_idle)
        command = [*interpreter, text.replace(URL_IN_PAGES, self.server.url)]
        return run(command, self.directory, FMA_URL=self.server.url, COLUMNS="200")

    def _is_idle(self):
        [launcher] = self.client.status().launchers
        return not any(
            engine.in_flight or engine.state == "stopping" for engine in launcher.engines
        )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a stand-in for the reader's clone, in which the examples may write files."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "configs", clone / "configs")
    return clone


@pytest.fixture(scope="module")
def server(directory):
    # The pages show a CPU slot, so the server has to leave any GPU of this machine unused.
    command = [FMA, "serve", DEMO_CONFIG, "--port", "0", "--cpu-devices", "1"]
    with running(command, directory / "serve.log", environment(**ONE_THREAD), directory) as program:
        program.expect("Try it")
        yield program
        assert program.interrupt() == 0  # The tutorial ends with Ctrl-C.


@pytest.fixture
def reader(server, directory):
    """Put the server back as it was after its start, with both of the demo's models asleep."""
    with Client(server.url) as client:
        client.apply(directory / DEMO_CONFIG)
        for model in client.status().models:
            client.wake(model.name)
            client.sleep(model.name)
        yield Reader(server=server, client=client, directory=directory)


def test_the_readme(reader):
    assert reader.follow("README.md")


def test_the_tutorial(reader):
    page = "docs/tutorial.md"
    shown_config = yaml.safe_load(code_blocks(page, "yaml")[0])
    assert shown_config == yaml.safe_load((ROOT / DEMO_CONFIG).read_text())
    assert len(reader.follow(page)) == len(examples(page)) > 0


@pytest.mark.parametrize("name", ["shared-engines", "adapters", "presets"])
def test_a_guide(reader, name):
    page = f"docs/{name}.md"
    assert len(reader.follow(page)) >= len(examples(page)) > 0


def test_the_python_client(reader):
    [output] = reader.follow("docs/api.md")
    shown = "hot\nasleep stopped\n...\nsmol stopped\nsmol-360m asleep\nmodel_not_found ..."
    assert_shows(shown, output)


def test_the_custom_engine(reader):
    [source] = code_blocks("docs/engines.md", "python")
    [config] = code_blocks("docs/engines.md", "yaml")
    beside_config = (reader.directory / DEMO_CONFIG).parent
    (beside_config / "echo.py").write_text(source)
    (beside_config / "echo.yaml").write_text(config)
    reader.client.apply(beside_config / "echo.yaml")

    response = httpx.post(
        f"{reader.server.url}/v1/completions", json={"model": "echo"}, timeout=120
    )
    assert response.json() == {"model": "echo", "route": "/v1/completions"}
    assert reader.client.sleep("echo") == "asleep"
    assert reader.client.wake("echo") == "hot"


def test_the_simulator_prints_exactly_what_its_page_shows():
    [example] = examples("docs/simulator.md")
    output = run(["bash", "-c", example.command], ROOT, COLUMNS="80")
    assert [line.rstrip() for line in output.splitlines()] == example.output.splitlines()

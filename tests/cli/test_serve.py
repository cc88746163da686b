"""`fma serve` refuses bad options before it starts anything. tests/cluster runs it in full."""

import subprocess

import pytest

from testkit.processes import FMA, environment


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--host", "0.0.0.0"], "Set FMA_API_KEY, or pass --insecure"),
        (["--watch"], "--watch needs a config file"),
        (["--address", "ray://127.0.0.1:1"], "takes `auto`, or the HOST:PORT"),
        (["--address", "127.0.0.1:1"], "No Ray answers at 127.0.0.1:1"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(options, expected):
    command = [FMA, "serve", "org/a", "--port", "0", *options]
    env = environment(HF_HUB_OFFLINE="1")
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert expected in done.stderr
    assert done.returncode == 1

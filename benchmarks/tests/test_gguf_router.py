"""The gguf suite's requests work on both servers, and it measures only real switches."""

import pytest

from benchmarks import gguf_router
from testkit import gguf_models
from testkit.processes import LLAMA_SERVER, running, unused_port
from testkit.stack import stack


@pytest.mark.slow
async def test_it_measures_both_servers_and_notices_a_model_that_was_awake(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_router, "_SETTLE_S", 0)
    files = {name: gguf_models.make_chat(tmp_path / f"models/{name}.gguf") for name in "ab"}
    # Several threads would spin while they wait for each other on a busy machine.
    models = {name: {"model": str(file), "gpu": 1, "args": "-t 1"} for name, file in files.items()}
    port = unused_port()
    command = [LLAMA_SERVER, "--models-dir", tmp_path / "models", "--models-max", "1", "--offline"]
    with running(
        [*command, "-t", "1", "--port", str(port)], tmp_path / "log", {"HOME": str(tmp_path)}
    ) as peer:
        peer.expect("is listening")
        async with stack(tmp_path, models) as server:
            urls = (str(server.http.base_url), f"http://127.0.0.1:{port}")
            figures = [figure async for figure in gguf_router.compare(urls, ["a", "b"], rounds=2)]
            assert [figure.target.limit for figure in figures] == [1.2, 0.95, 0.95]
            with pytest.raises(RuntimeError, match="no switch was measured"):
                await anext(gguf_router.compare(urls, ["a", "b"], rounds=1))

"""The parts of the built-in servers that need neither torch nor vLLM."""

import pytest

from fma_ray import EngineSpec, FmaError
from fma_ray.engines.torch.server import TorchServer
from fma_ray.engines.vllm.server import command_line


def test_a_directory_that_holds_only_a_lora_adapter_is_refused_as_such(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FmaError, match="holds a LoRA adapter"):
        TorchServer.fetch(str(tmp_path), [], print)


def test_vllm_gets_the_home_directory_for_a_tilde_that_begins_a_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = ["--chat-template", "~/t", "--tokenizer=~/k", "--lora-modules", "a=~/a", "b=/b~/", "~"]
    words = command_line(EngineSpec(names=["a"], model="/m", args=args), "127.0.0.1", 1)
    assert " ".join(words[: len(args)]) == (
        "--chat-template /home/me/t --tokenizer=/home/me/k --lora-modules a=/home/me/a b=/b~/ ~"
    )

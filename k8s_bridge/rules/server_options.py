"""Parses the `options` of an InferenceServerConfig, which is a vLLM command line in one string.

The options are vLLM's flags, unless llama-server or a command is to serve the model. No shell ever
sees them.
"""

import re
from dataclasses import dataclass

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.config import shell_words
from fma_ray.engines.driver_registry import COMMAND, LLAMA_CPP, driver_of
from fma_ray.engines.vllm import flags as vllm_flags

_OPENING_QUOTE = re.compile(r"""(^|[\s=])['"]""")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """A command line, split into what a model's config has fields for, and the rest."""

    model: str
    served_names: list[str]
    args: list[str]
    gpu: str | None = None  # The model's `gpu` key, as far as vLLM's flags give it.


def parse(options: str, port: int, *, engine: str, has_command: bool) -> ServerOptions:
    """Parse the options of a server on `port`. Raise ValueError for a flag that fma-ray manages."""
    # fma-ray manages these flags too, but with these values they ask for what happens anyway.
    redundant = {"--enable-sleep-mode": [], "--port": [str(port)], "--host": ["0.0.0.0"]}
    models: list[str] = []
    served_names: list[str] = []
    args: list[str] = []
    for word, *following in _group_by_flag(_split(options)):
        flag = flag_name(word)
        values = [*word.split("=", 1)[1:], *following]
        if flag == "--model":
            models += values
        elif flag == "--served-model-name":
            served_names += values
        elif redundant.get(flag) != values:
            args += [word, *following]
    if len(models) > 1 or not (models or has_command):
        raise ValueError("should name one model, with --model")
    model = "".join(models)
    unique_names = list(dict.fromkeys(served_names or models))
    if driver_of(engine=engine, model=model, has_command=has_command) in (COMMAND, LLAMA_CPP):
        return ServerOptions(model=model, served_names=unique_names, args=args)
    args = vllm_flags.expand_abbreviations(args)
    if owned := next(filter(vllm_flags.is_owned, map(flag_name, args)), None):
        raise ValueError(vllm_flags.owned_flags_error([owned]))
    return ServerOptions(model=model, served_names=unique_names, args=args, gpu=_gpu(args))


def _gpu(args: list[str]) -> str | None:
    """Return a count from the parallelism flags, or else the value of the memory flag."""
    count = vllm_flags.parallel_device_count(args) or 1
    return str(count) if count > 1 else flag_value(args, vllm_flags.MEMORY_FLAG)


def _split(options: str) -> list[str]:
    # llm-d splits only at spaces, so its manifests have bare JSON, whose quotes must be kept. So
    # quotes count as a shell's only if some word or value begins with one.
    words = shell_words.split(options, quoting=bool(_OPENING_QUOTE.search(options)))
    return words[2:] if words[:2] == ["vllm", "serve"] else words


def _group_by_flag(words: list[str]) -> list[list[str]]:
    """Return each flag together with the words that follow it."""
    groups = [["--model"]]  # As with `vllm serve`, the model may come first, without its flag.
    for word in words:
        if flag_name(word) or re.match("-[a-zA-Z]", word):
            groups.append([word])
        else:
            groups[-1].append(word)
    return groups

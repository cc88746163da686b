"""Parses the `options` of an InferenceServerConfig, which is a vLLM command line in one string.

The options are vLLM's flags whichever engine is to run the model. No shell ever sees them.
"""

import re
from dataclasses import dataclass

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.config import shell_words
from fma_ray.engines.vllm import flags as vllm_flags

_OPENING_QUOTE = re.compile(r"""(^|[\s=])['"]""")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """A command line, split into what a model's config has fields for, and the rest."""

    model: str
    served_names: list[str]
    args: list[str]

    @property
    def gpu(self) -> str | None:
        """The model's `gpu` key: a count from the parallelism flags, or else the memory flag."""
        count = vllm_flags.parallel_device_count(self.args) or 1
        return str(count) if count > 1 else flag_value(self.args, vllm_flags.MEMORY_FLAG)


def parse(options: str, port: int) -> ServerOptions:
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
        elif redundant.get(flag) == values:
            continue
        elif vllm_flags.is_owned(flag):
            raise ValueError(vllm_flags.owned_flags_error([flag]))
        else:
            args += [word, *following]
    if len(models) != 1:
        raise ValueError("should name one model, with --model")
    unique_names = list(dict.fromkeys(served_names or models))
    return ServerOptions(model=models[0], served_names=unique_names, args=args)


def _split(options: str) -> list[str]:
    # llm-d splits only at spaces, so its manifests have bare JSON, whose quotes must be kept. So
    # quotes count as a shell's only if some word or value begins with one.
    words = shell_words.split(options, quoting=bool(_OPENING_QUOTE.search(options)))
    if words[:2] == ["vllm", "serve"]:
        words = words[2:]
    return vllm_flags.expand_abbreviations(words)


def _group_by_flag(words: list[str]) -> list[list[str]]:
    """Return each flag together with the words that follow it."""
    groups = [["--model"]]  # As with `vllm serve`, the model may come first, without its flag.
    for word in words:
        if flag_name(word) or re.match("-[a-zA-Z]", word):
            groups.append([word])
        else:
            groups[-1].append(word)
    return groups

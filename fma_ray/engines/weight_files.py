"""How large a model's weights are, from files that are already on this machine."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.engines.flags import flag_name, flag_value

# With these, a GPU may hold much less than the files do.
_SHRINKING = re.compile(r"quant|offload|load-format|hf-overrides|language-model-only")


def find(model: str, args: Sequence[str], directory: Path, env: Mapping[str, str]) -> Path | None:
    """The model's folder, or its place in the hub's cache. Nothing is downloaded."""
    home = Path(env.get("HOME", "/"))
    with suppress(OSError, ValueError):
        folder = home / model[2:] if model.startswith("~/") else directory / model
        if folder.exists():
            return folder
        hub_home = env.get("HF_HOME") or Path(
            env.get("XDG_CACHE_HOME", home / ".cache"), "huggingface"
        )
        cache = Path(env.get("HF_HUB_CACHE") or Path(hub_home, "hub"))
        repository = cache / f"models--{model.replace('/', '--')}"
        commit = (repository / "refs" / (flag_value(args, "--revision") or "main")).read_text()
        return repository / "snapshots" / commit.strip()
    return None


def size_bytes(folder: Path) -> int:
    """As they are served: vLLM loads 32-bit weights as 16-bit ones. 0 if it is not known."""
    total = 0
    with suppress(OSError, ValueError, AttributeError):
        files = [f for f in folder.glob("*.safetensors") if not f.name.startswith("consolidated")]
        total = sum(file.stat().st_size for file in files or folder.glob("pytorch_model*.bin"))
        config = json.loads((folder / "config.json").read_bytes())
        if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32":
            total //= 2
    return total


def least_gpu_bytes(folder: Path | None, args: Sequence[str]) -> int:
    shrunk = any(_SHRINKING.search(flag_name(arg)) or arg.startswith("-q") for arg in args)
    return 0 if shrunk or folder is None else size_bytes(folder)

"""Fail if CUDA is installed. It would add gigabytes to the head's image, which never uses it."""

import sys
from importlib import metadata

import torch

names = {each.name.lower().replace("_", "-") for each in metadata.distributions()}
names.discard("nvidia-ml-py")  # This is plain Python, which asks the driver what GPUs there are.
found = sorted(name for name in names if name.startswith(("nvidia-", "cuda-", "triton")))
if torch.version.cuda:
    found.append(f"torch for CUDA {torch.version.cuda}")
if found:
    sys.exit(
        f"The cpu image must not have CUDA, but it got {', '.join(found)}. "
        "Leave PIP_EXTRA_INDEX_URL unset, or set it to an index that has torch's CPU build."
    )

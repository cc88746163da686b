"""The entry point that installed `fma` scripts call."""

from fma_ray.__main__ import main

__all__ = ["main"]

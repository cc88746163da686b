"""The `fma` command. The two Pod programs branch off here, before anything large is imported."""

import sys
from importlib import import_module


def main() -> None:
    if sys.argv[1:] in (["requester"], ["provider"]):
        import_module(f"k8s_bridge.programs.{sys.argv[1]}").main()
    else:
        import_module("k8s_bridge.commands").main()

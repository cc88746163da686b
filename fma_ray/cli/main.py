"""The table of commands, and the code that loads and runs one.

Commands are named by import string, so that `fma status` does not pay for the imports of
`fma serve`, and so that this package does not import `k8s_bridge`. To add a command, write its
function, add a row to `COMMANDS`, and describe it in docs/api.md.
"""

import sys
from collections.abc import Collection, Sequence
from importlib import metadata
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import Annotated

import typer

from fma_ray.cli.terminal import err, printable
from fma_ray.errors import FmaError

# The groups and the commands are in the order in which `fma --help` lists them.
COMMANDS = {
    "Start a server": {
        "serve": "fma_ray.cli.serve:serve",
    },
    "Use a running server": {
        "status": "fma_ray.cli.monitor:status",
        "events": "fma_ray.cli.monitor:events",
        "logs": "fma_ray.cli.monitor:logs",
        "requests": "fma_ray.cli.requests:requests",
        "usage": "fma_ray.cli.usage:usage",
        "wake": "fma_ray.cli.wake_sleep:wake",
        "sleep": "fma_ray.cli.wake_sleep:sleep",
        "stop": "fma_ray.cli.wake_sleep:stop",
        "drain": "fma_ray.cli.drain:drain",
        "apply": "fma_ray.cli.apply:apply",
        "keys": "fma_ray.cli.keys:app",
    },
    "Prepare to serve": {
        "check": "fma_ray.cli.check:check",
        "simulate": "fma_ray.cli.simulate:simulate",
        "doctor": "fma_ray.cli.doctor:doctor",
    },
    "Kubernetes": {
        "requester": "fma_ray.cli.pod_programs:requester",
        "provider": "fma_ray.cli.pod_programs:provider",
        "wait": "k8s_bridge.hook_commands:wait",
        "resize": "k8s_bridge.hook_commands:resize",
        "keep-keys": "k8s_bridge.hook_commands:keep_keys",
        "reclaim": "k8s_bridge.hook_commands:reclaim",
        "prestop": "fma_ray.cli.prestop:prestop",
        "uninstall": "k8s_bridge.commands:uninstall",
    },
}
COMMAND_NAMES = tuple(name for group in COMMANDS.values() for name in group)


def run(arguments: Sequence[str]) -> None:
    """Run a command line, and exit. An FmaError is printed without a traceback, and exits 1."""
    if isinstance(sys.stdout, TextIOWrapper):
        # A model's name may have characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    app = build_app(_commands_needed_for(arguments))
    try:
        app(list(arguments), prog_name="fma")
    except FmaError as error:
        err.print(printable(str(error)), style="red")
        sys.exit(1)


def build_app(names: Collection[str] = COMMAND_NAMES) -> typer.Typer:
    """Import the named commands, and return an application that has only those."""
    app = typer.Typer(
        help="Serve many language models from few GPUs.",
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for title, group in COMMANDS.items():
        for name, import_string in group.items():
            if name not in names:
                continue
            command = resolve_name(import_string)
            if isinstance(command, typer.Typer):  # It has subcommands.
                app.add_typer(command, name=name, rich_help_panel=title)
            else:
                app.command(name, rich_help_panel=title)(command)
    return app


def _commands_needed_for(arguments: Sequence[str]) -> Sequence[str]:
    first = arguments[0] if arguments else ""
    if first in COMMAND_NAMES:
        return [first]
    if first == "--version":
        return []
    # The help lists every command, and a misspelt command gets the nearest name as a suggestion.
    return COMMAND_NAMES


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fma-ray {metadata.version('fma-ray')}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that come before a command. Their callbacks do the work."""

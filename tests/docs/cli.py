"""The commands of `fma`, as objects that the tests of the manual can inspect."""

import typer

from fma_ray.cli.main import build_app

COMMANDS = typer.main.get_command(build_app()).commands
COMMANDS |= {f"keys {name}": command for name, command in COMMANDS["keys"].commands.items()}

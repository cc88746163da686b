"""The commands of `fma`, as objects that the tests of the manual can inspect."""

import typer

from k8s_bridge.commands import app

COMMANDS = typer.main.get_command(app).commands

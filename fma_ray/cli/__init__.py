"""The `fma` command line.

`main.py` lists the commands, and imports only the one that is run. A command is a plain function
whose annotations are its options and whose docstring is its help. Helper modules that belong to
one command start with its name, as `serve_banner.py` does.

This file imports nothing, because the slim image loads it without typer or rich.
"""

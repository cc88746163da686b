"""The entry point of the `fma` command, and of `python -m fma_ray`.

The slim image has none of the CLI's dependencies, so its two programs branch off here, before
typer is imported. So does the preStop hook, to start quickly. Every other command goes through
`fma_ray.cli.main`.
"""

import sys

from fma_ray.cli import pod_programs


def main() -> None:
    """Run the command that `sys.argv` names."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in pod_programs.PROGRAMS:
        pod_programs.run(arguments[0], arguments[1:])
    elif arguments[:1] == ["prestop"]:
        from fma_ray.cli import prestop

        prestop.run(arguments[1:])
    else:
        from fma_ray.cli.main import run

        run(arguments)


if __name__ == "__main__":
    main()

"""The consoles that commands print on.

Model names, logs and errors come from users and engines. So the consoles interpret no markup, and
such text goes through `printable`, which keeps it from sending control codes to the terminal.
"""

import re

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


def printable(text: str) -> str:
    """Return `text` without control codes. A carriage return becomes a newline."""
    return _CONTROL_CODES.sub("", text.replace("\r", "\n"))


def print_note(text: str) -> None:
    """Print something that the user should know, but that does not fail the command."""
    err.print(printable(f"Note: {text}"), style="yellow")

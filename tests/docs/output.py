"""Compares a command's output with what a page shows, apart from what varies between runs."""

import re

# Each pattern is replaced on both sides, in this order.
_VARYING = [
    (r"^warn .*", ""),  # What `fma doctor` warns of depends on the machine.
    (r" --url \S+", ""),  # The hints name the address unless it is the default one.
    (r"\+(cpu|cu\d+)\b", ""),  # The build of torch.
    (r"(?<=Launcher )\S+", "LAUNCHER"),
    (r"\b[0-9a-f]{4}-\d+\b", "ENGINE"),
    (r"(?<= )/\S+", "PATH"),
    (r"\b\d+(\.\d+)*( (ms|s|MiB|GiB))?\b", "NUMBER"),
    (r"\s+", " "),
]


def missing_lines(shown, output):
    """Return the lines of `shown` that `output` lacks, or has in another order.

    `output` may have more lines, and `...` in `shown` stands for any text.
    """
    remaining = [_normalise(line) for line in output.splitlines()]
    missing = []
    for line in shown.splitlines():
        if _normalise(line) in ("", "..."):
            continue
        pattern = ".*".join(map(re.escape, _normalise(line).split("...")))
        matches = [index for index, real in enumerate(remaining) if re.fullmatch(pattern, real)]
        if matches:
            del remaining[: matches[0] + 1]
        else:
            missing.append(line)
    return missing


def _normalise(line):
    for pattern, replacement in _VARYING:
        line = re.sub(pattern, replacement, line)
    return line.strip()

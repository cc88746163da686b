"""A simulation, drawn: which model held each GPU, and how long requests waited, over time."""

import math
from collections import Counter, defaultdict
from string import ascii_uppercase

from rich.text import Text

from fma_ray.cli.terminal import plain
from fma_ray.simulation.simulator import SimulationResult
from fma_ray.units import format_seconds

_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_MARKS = ascii_uppercase[:12]
_BARS = " ▁▂▃▄▅▆▇█"
_GPUS_SHOWN = 32
_MARGIN = 8


def draw(record: SimulationResult, gpus: int, width: int) -> Text:
    columns = max(20, min(width, 160) - _MARGIN)
    step_s = max(record.end_s, 1e-3) / columns
    busiest = Counter(served.model for served in record.served).most_common(len(_MARKS))
    marks = {
        model: Text(_MARKS[rank], _COLOURS[rank % len(_COLOURS)])
        for rank, (model, _) in enumerate(busiest)
    }
    held = _time_held(record, step_s)
    lines = [Text(), Text(f"Who held each GPU longest, in steps of {format_seconds(step_s)}:")]
    for gpu in range(min(gpus, _GPUS_SHOWN)):
        holders = (held[f"GPU {gpu}", column].most_common(1) for column in range(columns))
        cells = (marks.get(most[0][0], "+") if most else "." for most in holders)
        lines.append(Text.assemble(f"GPU {gpu}".ljust(_MARGIN), *cells))
    longest_s = [0.0] * columns
    for served in record.served:
        column = min(columns - 1, int(served.at_s / step_s))
        longest_s[column] = max(longest_s[column], served.wait_s)
    top_s = max(longest_s)
    bars = (_BARS[math.ceil(8 * wait_s / top_s) if top_s else 0] for wait_s in longest_s)
    lines.append(Text("Wait".ljust(_MARGIN) + "".join(bars)))
    legend = [Text.assemble(mark, " ", plain(model)) for model, mark in marks.items()]
    legend += [Text("+ another"), Text(". none"), Text(f"█ a wait of {format_seconds(top_s)}")]
    return Text("\n").join([*lines, Text("   ").join(legend)])


def _time_held(
    record: SimulationResult, step_s: float
) -> defaultdict[tuple[str, int], Counter[str]]:
    """In milliseconds, by device and column, then by model."""
    held: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for model, devices, from_s, to_s in record.spans:
        for column in range(int(max(0, from_s) / step_s), math.ceil(to_s / step_s)):
            overlap_s = min(to_s, (column + 1) * step_s) - max(from_s, column * step_s)
            for device in devices:
                held[device, column][model] += math.ceil(overlap_s * 1000)
    return held

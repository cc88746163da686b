"""Draws a simulation as text: which model was awake on each GPU, the swaps, and the delays.

Time runs from left to right, and each character stands for one step of it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from rich.text import Text

from fma_ray.cli.terminal import printable
from fma_ray.simulation.result import SimulationResult
from fma_ray.units import format_seconds, plural

_LETTERS = ascii_uppercase[:12]  # The busiest models get one each.
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_OTHER_MODEL = Text("+")
_NO_MODEL = Text(".")
_BARS = " ▁▂▃▄▅▆▇█"
_MAX_GPUS_SHOWN = 32
_LABEL_WIDTH = 8
_MAX_WIDTH = 160
_MIN_STEPS = 20


def draw_timeline(result: SimulationResult, *, gpus: int, width: int) -> Text:
    """Return a row for each GPU, rows of bars and a legend, for a terminal of this width."""
    steps = max(_MIN_STEPS, min(width, _MAX_WIDTH) - _LABEL_WIDTH)
    step_s = max(result.end_s, 1e-3) / steps
    letters = _assign_letters(result)
    awake_ms = _awake_ms(result, step_s)
    delays_s = _longest_delays_s(result, steps, step_s)
    title = f"The model awake on each GPU (one character is {format_seconds(step_s)}):"
    lines = [Text(), Text(title)]
    for index in range(min(gpus, _MAX_GPUS_SHOWN)):
        gpu = f"GPU {index}"
        cells = (_cell(awake_ms[gpu, step], letters) for step in range(steps))
        lines.append(Text.assemble(gpu.ljust(_LABEL_WIDTH), *cells))
    highest_bar = f"a delay of {format_seconds(max(delays_s))}"
    if result.swaps:
        swaps = _swap_counts(result, steps, step_s)
        lines.append(Text("Swaps".ljust(_LABEL_WIDTH) + _bar_chart(swaps)))
        highest_bar = f"{plural(max(swaps), 'swap')}, or {highest_bar}"
    lines.append(Text("Delay".ljust(_LABEL_WIDTH) + _bar_chart(delays_s)))
    lines.append(_legend(letters, highest_bar))
    return Text("\n").join(lines)


def _assign_letters(result: SimulationResult) -> dict[str, Text]:
    busiest = Counter(result.served.column("model")).most_common(len(_LETTERS))
    return {
        model: Text(_LETTERS[rank], _COLOURS[rank % len(_COLOURS)])
        for rank, (model, _) in enumerate(busiest)
    }


def _awake_ms(result: SimulationResult, step_s: float) -> dict[tuple[str, int], Counter[str]]:
    """For each GPU and step, count the milliseconds for which each model was awake."""
    awake_ms: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for span in result.spans:
        for step in range(int(max(0, span.from_s) / step_s), math.ceil(span.to_s / step_s)):
            overlap_s = min(span.to_s, (step + 1) * step_s) - max(span.from_s, step * step_s)
            for gpu in span.devices:
                awake_ms[gpu, step][span.model] += math.ceil(overlap_s * 1000)
    return awake_ms


def _cell(awake_ms: Counter[str], letters: Mapping[str, Text]) -> Text:
    """Return the letter of the model that was awake for longest in one step."""
    if not awake_ms:
        return _NO_MODEL
    [(model, _)] = awake_ms.most_common(1)
    return letters.get(model, _OTHER_MODEL)


def _longest_delays_s(result: SimulationResult, steps: int, step_s: float) -> list[float]:
    longest_s = [0.0] * steps
    for at_s, delay_s in zip(result.served.column("at_s"), result.delays_s(), strict=True):
        step = min(steps - 1, int(at_s / step_s))
        longest_s[step] = max(longest_s[step], delay_s)
    return longest_s


def _swap_counts(result: SimulationResult, steps: int, step_s: float) -> list[int]:
    counts = Counter(min(steps - 1, int(at_s / step_s)) for at_s in result.swaps.column("at_s"))
    return [counts[step] for step in range(steps)]


def _bar_chart(values: Sequence[float]) -> str:
    highest = max(values) or 1
    return "".join(_BARS[math.ceil((len(_BARS) - 1) * value / highest)] for value in values)


def _legend(letters: Mapping[str, Text], highest_bar: str) -> Text:
    entries = [Text.assemble(letter, " ", printable(model)) for model, letter in letters.items()]
    entries += [
        Text.assemble(_OTHER_MODEL, " another model"),
        Text.assemble(_NO_MODEL, " no model"),
        Text(f"{_BARS[-1]} {highest_bar}"),
    ]
    return Text("   ").join(entries)

"""The race as an SVG picture: a panel for each measure, with a bar for each contestant."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from html import escape

_MARGIN, _NAMES_WIDTH, _PANEL_WIDTH, _BAR_WIDTH = 16, 200, 240, 125
_HEADING_HEIGHT, _ROW_HEIGHT = 58, 24
_PANELS_ACROSS = 3
_OURS, _OTHERS, _TEXT, _FAINT_TEXT = "#1f6feb", "#9aa4b1", "#1f2328", "#59636e"


@dataclass(frozen=True)
class Panel:
    """One measure, with a value for each contestant."""

    title: str
    unit: str
    values: Sequence[float]  # In the order of the names.
    higher_is_better: bool = False


def label(value: float, unit: str) -> str:
    """Format a value with about three digits, and its unit."""
    if value < 10:
        return f"{value:.2f} {unit}"
    return f"{value:.1f} {unit}" if value < 100 else f"{value:.0f} {unit}"


def draw(names: Sequence[str], ours: Collection[str], panels: Sequence[Panel], caption: str) -> str:
    """Return the SVG. Bars start at zero, and those of the names in `ours` are coloured."""
    is_ours, parts, bottom = [name in ours for name in names], [], 0
    for number, panel in enumerate(panels):
        down, across = divmod(number, _PANELS_ACROSS)
        height = _HEADING_HEIGHT + _ROW_HEIGHT * len(names)
        top, bottom = down * height, (down + 1) * height
        if across == 0:
            parts += [
                _text(_MARGIN, _row_top(top, row) + 13, name, bold=is_ours[row])
                for row, name in enumerate(names)
            ]
        parts += _panel(_NAMES_WIDTH + _PANEL_WIDTH * across, top, panel, is_ours)
    width, height = _NAMES_WIDTH + _PANEL_WIDTH * _PANELS_ACROSS, bottom + 40
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
            f' width="{width}" font-family="system-ui, sans-serif" font-size="13">',
            f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
            *parts,
            _text(_MARGIN, height - _MARGIN, caption, colour=_FAINT_TEXT),
            "</svg>\n",
        ]
    )


def _panel(x: int, top: int, panel: Panel, is_ours: Sequence[bool]) -> Iterator[str]:
    better = "Higher" if panel.higher_is_better else "Lower"
    yield _text(x, top + 30, panel.title, bold=True)
    yield _text(x, top + 47, f"{better} is better", colour=_FAINT_TEXT)
    for row, value in enumerate(panel.values):
        y, length = _row_top(top, row), max(2, round(_BAR_WIDTH * value / max(panel.values)))
        colour = _OURS if is_ours[row] else _OTHERS
        yield f'<rect x="{x}" y="{y}" width="{length}" height="17" fill="{colour}"/>'
        yield _text(x + length + 6, y + 13, label(value, panel.unit), bold=is_ours[row])


def _row_top(panel_top: int, row: int) -> int:
    return panel_top + _HEADING_HEIGHT + _ROW_HEIGHT * row


def _text(x: int, y: int, text: str, *, bold: bool = False, colour: str = _TEXT) -> str:
    style = f'font-weight="{600 if bold else 400}" fill="{colour}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'

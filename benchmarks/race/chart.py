"""The race as an SVG picture: a row for each contestant, and a panel of bars for each measure."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

_NAMES_WIDTH, _PANEL_WIDTH, _BAR_WIDTH = 190, 180, 110
_TOP, _ROW_HEIGHT = 44, 30
_OURS, _OTHERS = "#1f6feb", "#9aa4b1"


def label(value: float, unit: str) -> str:
    return f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f} {unit}"


def draw(
    panels: Sequence[tuple[str, str]], rows: Mapping[str, Sequence[float]], caption: str
) -> str:
    """`panels` are titles with their units. The first row is ours."""
    width = _NAMES_WIDTH + _PANEL_WIDTH * len(panels)
    height = _TOP + _ROW_HEIGHT * len(rows) + 34
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        *(_text(16, _TOP + _ROW_HEIGHT * n + 14, name, n == 0) for n, name in enumerate(rows)),
        _text(16, height - 14, caption),
    ]
    for n, (title, unit) in enumerate(panels):
        parts += _panel(_NAMES_WIDTH + _PANEL_WIDTH * n, title, unit, [r[n] for r in rows.values()])
    return "\n".join([*parts, "</svg>\n"])


def _panel(x: int, title: str, unit: str, values: Sequence[float]) -> Iterator[str]:
    yield _text(x, 28, title, bold=True)
    for n, value in enumerate(values):
        y, length = _TOP + _ROW_HEIGHT * n, max(2, round(_BAR_WIDTH * value / max(values)))
        colour = _OTHERS if n else _OURS
        yield f'<rect x="{x}" y="{y}" width="{length}" height="18" fill="{colour}"/>'
        yield _text(x + length + 6, y + 14, label(value, unit), n == 0)


def _text(x: int, y: int, text: str, bold: bool = False) -> str:
    return f'<text x="{x}" y="{y}" font-weight="{600 if bold else 400}">{escape(text)}</text>'

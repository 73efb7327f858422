"""Text in figures: drawn as it stands, measured, wrapped and sized to its room. Lengths are in points."""

import textwrap
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Formatter

from headscope.core.text import escaped
from headscope.plots.fitting import SMALLEST_FONT, keep_fitted

LINE = 1.1  # the least distance between two labels' baselines, in font sizes
_HINTING = 1.06  # how much wider than its outlines small text can be in pixels
_MOST_LINES = 4
_REMEMBERED = 1024  # texts; a layout measures each label many times


@cache
def _glyph(character: str, paths: tuple[str, ...]) -> tuple[str, float]:
    """What is drawn for a character with these fonts, and its width in font sizes."""
    for path in paths:
        if font_manager.get_font(path).get_char_index(ord(character)):
            font = font_manager.FontProperties(fname=path, size=1)
            one, two = (text_to_path.get_text_width_height_descent(character * n, font, False)[0] for n in (1, 2))
            return character.replace("$", r"\$"), _HINTING * (two - one)
    return escaped(character), 0.65 * len(escaped(character))


@cache
def _font_paths(families: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    return tuple(font_manager.findfont(font_manager.FontProperties(family=list(names))) for names in families)


def _fonts() -> tuple[str, ...]:
    settings: Any = rcParams
    families = (settings.get(f"font.{name}", [name]) for name in settings["font.family"])  # "serif" stands for a list
    return _font_paths(tuple(map(tuple, families)))


def _literal(text: str, fonts: tuple[str, ...]) -> str:
    return "".join([_glyph(character, fonts)[0] for character in text])


@lru_cache(_REMEMBERED)
def _width(text: str, fonts: tuple[str, ...]) -> float:
    return sum([_glyph(character, fonts)[1] for character in text])


def literal(text: object) -> str:
    """Text that matplotlib draws as it stands: no mathtext, and code points for what its fonts lack."""
    return _literal(str(text), _fonts())


def text_width(text: str) -> float:
    """The width of `literal(text)`, in font sizes."""
    return _width(text, _fonts())


def wrapped(text: str, room: float, most_lines: int = _MOST_LINES) -> str:
    """`literal` text, in even lines that are at most `room` font sizes wide. What does not fit is cut, with "…"."""
    fonts = _fonts()
    if (width := _width(text, fonts)) <= room:
        return _literal(text, fonts)

    def fits(lines: list[str]) -> bool:
        return all(_width(line, fonts) <= room for line in lines)

    lines = [text]
    for length in range(min(int(1.3 * len(text) * room / width), len(text)) + 2, 1, -1):
        shorter = list(_lines_of(text, length))
        if fits(lines) and (len(shorter) > len(lines) or _splits_a_word(text, length)):
            break
        lines = shorter
        if len(lines) > most_lines or most_lines == 1:
            lines[most_lines - 1 :] = [" ".join(lines[most_lines - 1 :])[: length - 1] + "…"]
            if fits(lines):
                break
    return "\n".join(_literal(line, fonts) for line in lines)


@lru_cache(_REMEMBERED)
def _lines_of(text: str, length: int) -> tuple[str, ...]:
    return tuple(textwrap.wrap(text, length) or [""])


def _splits_a_word(text: str, length: int) -> bool:
    return max(map(len, text.split()), default=0) > length


def keep_wrapped(ax: Axes, label: Text, text: str, overhang: float = 0) -> None:
    """Sets a title or an axis's label, in lines that pass each end of the axes by `overhang` at most."""
    label.set_text("\n".join(map(literal, text.split("\n"))))
    keep_fitted(ax, partial(_wrap, label, text, overhang), [label])


def _wrap(label: Text, text: str, overhang: float, size: np.ndarray) -> None:
    """Half of the overhang is a reserve, so that the layout's last step does not add a line that has no room."""
    length, font = size[1] if label.get_rotation() else size[0], float(label.get_fontsize())
    usual, widest = (
        "\n".join(wrapped(line, (length + reach) / font) for line in text.split("\n"))
        for reach in (overhang, 2 * overhang)
    )
    label.set_text(widest if widest.count("\n") <= label.get_text().count("\n") < usual.count("\n") else usual)


def keep_in_cells(ax: Axes, texts: Sequence[Text], shape: tuple[int, int], width: float, largest: float) -> None:
    """Sizes texts `width` font sizes wide for the cells of a grid of this shape. Those too small to read are hidden."""
    keep_fitted(ax, partial(_shrink, texts, shape, width, largest), texts)


def size_in_cell(size: np.ndarray, shape: tuple[int, int], width: float) -> float:
    """The largest font in which text `width` font sizes wide fits a cell, on axes of this size."""
    return float(min(size[0] / shape[1] / max(width, 1e-3), size[1] / shape[0] / LINE))


def _shrink(texts: Sequence[Text], shape: tuple[int, int], width: float, largest: float, size: np.ndarray) -> None:
    fitting = min(size_in_cell(size, shape, width), largest)
    for text in texts:
        text.set(fontsize=max(fitting, SMALLEST_FONT), visible=fitting >= SMALLEST_FONT)


def number_format(values: Sequence[float] | np.ndarray, digits: int = 3, sign: str = "") -> Callable[[float], str]:
    """One format for all of a chart's values, which gives the largest of them `digits` significant digits."""
    sizes = np.abs(np.asarray(values, float))
    power = int(f"{sizes[np.isfinite(sizes)].max(initial=0):.{digits - 1}e}".split("e")[1])
    unit = 0 if -3 <= power <= 5 else power
    decimals, suffix = max(digits - 1 - power + unit, 0), f"e{unit}" if unit else ""

    def text(value: float) -> str:
        written = f"{value / 10.0**unit:{sign}.{decimals}f}{suffix}" if np.isfinite(value) else str(value)
        return Formatter.fix_minus(written)

    return text

"""One legend for all of a figure's panels."""

from matplotlib.artist import Artist
from matplotlib.figure import Figure


def legend_below(figure: Figure, columns: int = 3) -> None:
    """Moves the panels' entries there, each name once."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    if entries:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)

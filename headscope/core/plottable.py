"""Gives a result `.plot()` and a notebook view. The drawing lives in headscope.plots, which loads on first use."""

from typing import Any


class Plottable:
    def plot(self, *args: Any, **options: Any) -> Any:
        """Draws this result on `ax=` (or a new figure) and returns the axes. See `headscope.plots` for the options."""
        from headscope.plots import plot

        return plot(self, *args, **options)

    def _repr_html_(self) -> str:
        from headscope.plots import notebook_html

        return notebook_html(self)

"""What every result can do: `save`, `to_frame`, `plot` and `info`."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from headscope.core.files import PathLike
from headscope.core.storage import write_result

if TYPE_CHECKING:
    import pandas


class Result:
    """A subclass has `info`, defines `to_frame`, registers a drawing in headscope.plots and is listed in saved.py.

    Its file holds its constructor's arguments, so it keeps each under that name, with or without a leading underscore.
    """

    _holds: ClassVar[tuple[type, ...]] = ()  # the classes among those arguments, other than containers and `Head`

    if TYPE_CHECKING:

        @property
        def info(self) -> dict[str, Any]:
            """The model, settings, sizes and versions that produced the numbers."""

    def save(self, path: PathLike) -> None:
        """Writes the whole result as one safetensors file, which `headscope.load` reads.

        An earlier result at `path` is replaced, once the new one is complete. Any other file there is refused.
        """
        write_result(self, path, self._derived())

    def _derived(self) -> dict[str, Tensor]:
        """Tensors that the file holds for other programs. Loading computes them again."""
        return {}

    def to_frame(self) -> "pandas.DataFrame":
        """The numbers as a pandas table, indexed by what they run over."""
        raise NotImplementedError

    def plot(self, *args: Any, **options: Any) -> Any:
        """Draws this result on `ax=` (or a new figure) and returns the axes. See `headscope.plots` for the options."""
        return _plots().plot(self, *args, **options)

    def _repr_html_(self) -> str:
        return _plots().notebook_html(self)


def _plots() -> ModuleType:
    """Imported on first use, since matplotlib is slow to load."""
    import headscope.plots

    return headscope.plots


def frame(axes: Mapping[str, Iterable[Any]], columns: Iterable[tuple[Any, Tensor]]) -> "pandas.DataFrame":
    """One row for each combination of the axes' labels, and one column for each named tensor of that shape."""
    import pandas

    levels = [pandas.Index(list(labels), name=name, tupleize_cols=False) for name, labels in axes.items()]
    index = pandas.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0] if levels else [0]
    named = list(columns)
    table = pandas.DataFrame(dict(enumerate(values.flatten().numpy(force=True) for _, values in named)), index)
    return table.set_axis(pandas.Index([name for name, _ in named], tupleize_cols=False), axis=1)


def leading_axes(shape: Iterable[int]) -> dict[str, range]:
    """For `frame`: axes whose meaning only the caller knows."""
    return {f"axis_{axis}": range(size) for axis, size in enumerate(shape)}

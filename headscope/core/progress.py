"""The one progress bar."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(
    description: str, unit: str, total: int | None = None, *, show: bool = True, steps: Iterable[Any] | None = None
) -> Any:
    """A tqdm bar on standard error. It appears only once the work has taken 2 seconds, and is cleared at the end."""
    return tqdm(steps, desc=description, unit=unit, total=total, disable=not show, delay=2, leave=False)

"""Progress bars, which show on a terminal only."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    items: Iterable[Any] | None, desc: str, unit: str, shown: bool | None = None, **options: Any
) -> Any:
    """By default it is shown where our INFO logs are."""
    shown = logging.getLogger(__name__).isEnabledFor(logging.INFO) if shown is None else shown
    return tqdm(items, desc=desc, unit=unit, disable=None if shown else True, **options)

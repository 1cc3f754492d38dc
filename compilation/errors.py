"""Failures whose message tells the user what to change."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting that cannot be used. The message names it and says what would work."""


class CompilationError(ValueError):
    """The model cannot be compiled or captured as configured."""


class UnprovenGuardError(CompilationError):
    """Compiled code assumes something about a size that does not always hold."""

    def __init__(self, message: str, sizes: dict[str, int] | None = None) -> None:
        super().__init__(message)
        # The least sizes that break it, by dim, if they are known.
        self.sizes = sizes or {}


class ToolchainError(CompilationError):
    """This machine cannot compile anything just now, though it can run eagerly."""


class CompilerNotFoundError(ToolchainError):
    """The machine has no C++ compiler."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about a wrong name: the nearest right one, if any is near.

    A `prefix` that all names share is left out of the comparison, where it would make any two look alike.
    """
    by_key = {other.removeprefix(prefix).lower(): other for other in known}
    nearest = difflib.get_close_matches(name.removeprefix(prefix).lower(), by_key, n=1)
    return f"; did you mean {by_key[nearest[0]]!r}?" if nearest else ""

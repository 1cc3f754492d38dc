"""Failures whose message tells the user what to change."""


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

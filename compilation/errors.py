"""Failures whose message tells the user what to change."""


class CompilationError(ValueError):
    """The model cannot be compiled or captured as configured."""


class UnprovenGuardError(CompilationError):
    """Compiled code assumes something about a size that does not always hold."""


class CompilerNotFoundError(CompilationError):
    """The machine has no C++ compiler."""

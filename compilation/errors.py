"""Failures whose message tells the user what to change."""


class CompilationError(ValueError):
    """The model cannot be compiled or captured as configured."""


class CompilerNotFoundError(CompilationError):
    """The machine has no C++ compiler."""

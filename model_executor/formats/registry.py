"""The names that `quantization` takes. Imports no torch."""

from compilation.errors import ConfigError, suggest

_BUILT_IN = ("int8", "int4", "compressed-tensors")
# The import path of each `Matrix` class that a plugin has added.
ADDED_FORMATS: dict[str, str] = {}


def register_format(name: str, class_path: str) -> None:
    if name.lower() in _BUILT_IN or ADDED_FORMATS.setdefault(name.lower(), class_path) != class_path:
        raise ConfigError(f"there is already another weight format named {name!r}")


def require_format(name: str | None) -> None:
    known = [*_BUILT_IN, *ADDED_FORMATS]
    if name is not None and name not in known:
        raise ConfigError(
            f"quantization must be one of {', '.join(known)}; got {name!r}{suggest(name, known)}"
        )

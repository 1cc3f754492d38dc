"""The names that `quantization` takes. Imports no torch."""

from compilation.errors import ConfigError, suggest

# What a checkpoint may be said to have, and our name for that.
STORED_METHODS = {
    **{method: method for method in ("fp8", "compressed-tensors", "gguf", "gptq", "awq", "mxfp4")},
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "modelopt": "fp8",
    "fbgemm_fp8": "fp8",
}
_BUILT_IN = ("int8", "int4", *STORED_METHODS)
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

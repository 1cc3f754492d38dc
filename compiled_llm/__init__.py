"""An LLM inference engine built on torch.compile."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

# Names are imported on first use, so that `--help` and other light paths pay only for what they touch.
_STUB = Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_MODULES = {name: module for module, name in re.findall(r"^from (\S+) import (\w+)", _STUB, re.MULTILINE)}
# `import *` leaves out what would load torch, ranks or replicas.
_HEAVY = ("compilation.passes", "compiled_llm.executor", "compiled_llm.replicas")
__all__ = [name for name, module in _MODULES.items() if not module.startswith(_HEAVY)]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


def _refuse_shadowed_packages() -> None:
    """Our other packages have common names, and a file beside the user's script is found before them."""
    root = Path(__file__).resolve().parent.parent
    for name in ("kv", "compilation", "model_executor"):
        spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
        if spec is None:
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), name))
        if found.resolve() != (root / name / "__init__.py").resolve():
            raise ImportError(f"{found} shadows the package {name!r} of compiled-llm; rename or move it")


_refuse_shadowed_packages()

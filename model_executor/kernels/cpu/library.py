"""Builds the C++ sources beside this file and binds their entry points."""

from pathlib import Path

from compilation.cache.store import CompileCache
from compilation.native.build import load_library
from compilation.native.launch import Launcher, NativeKernel

_HEADS, _CACHE = "pii", "ppiiii"
_SIGNATURES = {
    "packed_linear": "pipippiiiiii",
    "paged_attention": _HEADS + "ppipippp" + "iiiiiiii" + "ff",
    "rms_norm": _HEADS + "ppiiiif",
    "add_rms_norm": "pipipppiiif",
    "gated_activation": "pipiiii",
    "rotary_embedding": _HEADS + "pppiiiii",
    "write_kv_cache": 2 * _HEADS + _CACHE + "pii",
    "rope_and_cache": 3 * _HEADS + _CACHE + "ppppppiiiif",
    "mixture_of_experts": "pipipipiip" + "iiiiiiii",
}

# The library holds no engine's state, so all engines of a process share it.
kernels: dict[str, NativeKernel] = {}
_panel_width = 0


def load(cache: CompileCache, target: str = "native") -> None:
    global _panel_width
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
    launcher, library = Launcher(cache), load_library("kernels", sources, cache, target)
    kernels.update(
        {name: NativeKernel(launcher, library, name, letters) for name, letters in _SIGNATURES.items()}
    )
    _panel_width = library.panel_width()


def panel_width() -> int:
    """Output features in a panel of packed weights: two of this processor's vectors."""
    return _panel_width

"""Builds the C++ sources beside this file and binds their entry points."""

import functools
from pathlib import Path

from compilation.cache.factors import cpu_features
from compilation.cache.store import CompileCache
from compilation.native.build import load_library
from compilation.native.launch import Launcher, NativeKernel

_HEADS, _CACHE = "pii", "ppiiii"
_SIGNATURES = {
    "packed_linear": "pipippiiiiii",
    "packed_rows": "pippiii",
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


def load(cache: CompileCache, target: str = "native") -> None:
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
    launcher = Launcher(cache)
    library = load_library("kernels", sources, cache, target, [f"-DVECTOR_LANES={vector_lanes()}"])
    kernels.update(
        {name: NativeKernel(launcher, library, name, letters) for name, letters in _SIGNATURES.items()}
    )


@functools.cache
def vector_lanes() -> int:
    """Decided here and not by the compiler, so that weights can be packed while the kernels are built."""
    features = cpu_features().split()
    return 16 if "avx512f" in features else 8 if "avx2" in features else 4


def panel_width() -> int:
    """Output features in a panel of packed weights."""
    return 2 * vector_lanes()

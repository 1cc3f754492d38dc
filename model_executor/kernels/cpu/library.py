"""Builds the C++ sources beside this file and binds their entry points."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from compilation.cache.factors import cpu_features
from compilation.cache.store import CompileCache
from compilation.native.build import load_library
from compilation.native.launch import Launcher, NativeKernel

_FOLDER = Path(__file__).parent
_SOURCES = ("attention.cpp", "linear.cpp", "moe.cpp", "rows.cpp")
_HEADS, _CACHE, _MATMUL = "pii", "ppiiiii", "piipipiiipppppippp" + 11 * "i" + "f"
_SIGNATURES = {
    "packed_linear": _MATMUL,
    "packed_rows": "pippiii",
    "paged_attention": _HEADS + "ppipippppp" + 10 * "i" + "ff",
    "rms_norm": _HEADS + "ppiiiif",
    "add_rms_norm": "pipipppiiif",
    "gated_activation": "pipiiii",
    "softcap": "pipiiif",
    "rotary_embedding": _HEADS + "pppiiiiiii",
    "write_kv_cache": 2 * _HEADS + _CACHE + "pii",
    "rope_and_cache": 3 * _HEADS + _CACHE + "ppppppiiiiiif",
    "top_k": "piiippiiiii",
    "routed_linear": "ipiipii" + 2 * "pi" + "iiip" + 11 * "i",
    "mixture_of_experts": "ipipi" + 4 * "pi" + "iiip" + 13 * "i",
}
_QUANTIZED_SIGNATURES = {
    "quantized_linear": _MATMUL,
    "quantize_activations": "pipiii",
    "quantized_rows": "pipiippiii",
}
_ADAPTERS = "pppp" + 7 * "i"
_LORA_SIGNATURES = {"adapted_linear": "i" + _ADAPTERS + _MATMUL, "add_lora": _ADAPTERS + "pipipiii"}

# The libraries hold no engine's state, so all engines of a process share them.
kernels: dict[str, NativeKernel] = {}


def load(cache: CompileCache, target: str = "native") -> None:
    _load(cache, [_FOLDER / name for name in _SOURCES], _SIGNATURES, target)


def load_quantized(cache: CompileCache, target: str = "native") -> None:
    _load(cache, [_FOLDER / "quantized.cpp"], _QUANTIZED_SIGNATURES, target)


def load_lora(cache: CompileCache, target: str = "native") -> None:
    _load(cache, [_FOLDER / "lora.cpp"], _LORA_SIGNATURES, target)


def _load(cache: CompileCache, sources: Sequence[Path], signatures: Mapping[str, str], target: str) -> None:
    launcher, files = Launcher(cache), [*sources, *sorted(_FOLDER.glob("*.h"))]
    library = load_library("kernels", files, cache, target, [f"-DVECTOR_LANES={vector_lanes()}"])
    ctypes.c_void_p.in_dll(library, "team_runner").value = launcher.team_runner
    kernels.update(
        {name: NativeKernel(launcher, library, name, letters) for name, letters in signatures.items()}
    )


@functools.cache
def vector_lanes() -> int:
    """Decided here and not by the compiler, so that weights can be packed while the kernels are built."""
    features = cpu_features().split()
    return 16 if "avx512f" in features else 8 if "avx2" in features else 4


def panel_width() -> int:
    """Output features in a panel of packed weights."""
    return 2 * vector_lanes()


def has_integer_dots() -> bool:
    """Whether int8_dot.h has instructions for this processor, with which int8 rows beat fp32 ones."""
    return ("avx512bw" if vector_lanes() == 16 else "avx2") in cpu_features().split()

"""Builds the C++ sources beside this file and binds their entry points."""

import ctypes
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from compilation.cache.store import CompileCache
from compilation.errors import CompilationError
from compilation.native.build import load_library
from compilation.native.launch import Launcher, NativeKernel
from compilation.ops.bfloat import BFLOAT_BITS, EXACT_GROUP, ROUNDING_GROUP
from compilation.ops.int16 import INT16_BITS
from model_executor.kernels.cpu import processor
from model_executor.kernels.cpu.processor import Variant

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_HEADS, _CACHE, _STACK, _TUNING = "pii", "ppiiiii", "ipipiiii", 8 * "i"
_MATMUL = "piipipiiipppppippp" + "iiiii" + _TUNING + "if"
_FLOAT_SIGNATURES = {"packed_linear": _MATMUL, "packed_rows": "pippiii"}
_ATTENTION_SIGNATURES = {"paged_attention": _HEADS + "ppipipppp" + _HEADS + "pp" + 10 * "i" + "ff"}
_ROW_SIGNATURES = {
    "rms_norm": _HEADS + "ppiiiif",
    "layer_norm": "pipppiiif",
    "add_rms_norm": "pipipppiiif",
    "gated_activation": "pipiiii",
    "table_rows": "piiippiii",
    "softcap": "pipiiif",
    "rotary_embedding": _HEADS + "pppiiiiiii",
    "write_kv_cache": 2 * _HEADS + _CACHE + "pii",
    "rope_and_cache": 3 * _HEADS + _CACHE + "ppppppiiiiiif",
}
_EXPERT_SIGNATURES = {
    "top_k": "piiippiiiii",
    "routed_linear": "piipii" + _STACK + "ip" + 6 * "i" + _TUNING,
    "mixture_of_experts": "pipi" + 2 * _STACK + "ip" + 8 * "i" + _TUNING,
}
_QUANTIZED_SIGNATURES = {"quantized_linear": _MATMUL, "quantized_rows": "pipippiii"}
_PACKING_SIGNATURES = {"pack_bfloat": "pipp" + 6 * "i", "bfloat_rows": "ppippiii"}
_ADAPTERS = "pppp" + 7 * "i"
_LORA_SIGNATURES = {"adapted_linear": "i" + _ADAPTERS + _MATMUL, "add_lora": _ADAPTERS + "pipipiii"}
_STEP = "pppppp" + "ii"
_RECURRENT_SIGNATURES = {
    "conv": "pipp" + _STEP + 6 * "i",
    "scan": 3 * _HEADS + "piiiipip" + _STEP + 6 * "i" + "f",
}

# By the type of a cache's elements, the flag in attention.cpp that builds the code for it.
_CACHE_TYPES = {"float32": 1, "float16": 2, "bfloat16": 4, "int8": 8, "uint8": 16}


class _Kernels(dict[str, NativeKernel]):
    """The libraries hold no engine's state, so all engines of a process share them."""

    cache: CompileCache | None = None

    def __missing__(self, name: str) -> NativeKernel:
        loaders: Mapping[str, Callable[[CompileCache], None]] = {
            **dict.fromkeys(_FLOAT_SIGNATURES, load_floats),
            **dict.fromkeys(_ROW_SIGNATURES, load_rows),
            **dict.fromkeys(_EXPERT_SIGNATURES, load_experts),
            **{f"paged_attention_{dtype}": load_attention for dtype in _CACHE_TYPES},
        }
        if self.cache is None:
            raise KeyError(name)
        loaders[name](self.cache)
        return self[name]


kernels = _Kernels()


def load_on_demand(cache: CompileCache) -> None:
    """From now on, a kernel of `load` that has not been loaded is fetched when it is first called."""
    kernels.cache = cache


def load(cache: CompileCache, target: str = "native") -> None:
    """The kernels that any model, pass or plugin may call."""
    for loader in (load_floats, load_rows, load_experts):
        loader(cache, target)
    load_attention(cache, target=target)


def load_floats(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["linear.cpp"], target), _FLOAT_SIGNATURES)


def load_rows(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["rows.cpp"], target), _ROW_SIGNATURES)


def load_experts(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["moe.cpp"], target), _EXPERT_SIGNATURES)


def load_attention(
    cache: CompileCache, dtypes: Collection[str] = _CACHE_TYPES, target: str = "native"
) -> None:
    """For caches of these types. Each type takes as long to build as all the rest of the file."""
    flags = sum(_CACHE_TYPES[dtype] for dtype in dtypes)
    library = _library(cache, ["attention.cpp"], target, [f"-DCACHE_TYPES={flags}"])
    for dtype in dtypes:
        _bind(cache, library, _ATTENTION_SIGNATURES, f"_{dtype}")


def load_quantized(cache: CompileCache, bits: int, target: str = "native") -> None:
    """`bits` is the number of a `Coding`."""
    variants = [Variant(name, (f"-DCODING={bits}", *own)) for name, own in processor.quantized_variants()]
    library = _best_library(cache, "quantized.cpp", target, variants)
    _bind(cache, library, _QUANTIZED_SIGNATURES, f"_{bits}")
    _bind(cache, library, {"quantize_activations": "pipiii"})


def load_recurrent(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["recurrent.cpp"], target), _RECURRENT_SIGNATURES)


def load_encoder(cache: CompileCache, target: str = "native") -> None:
    signatures = {"encoder_attention": 3 * _HEADS + "ppp" + 8 * "i" + "f"}
    _bind(cache, _library(cache, ["encoder.cpp"], target), signatures)


def load_lora(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["lora.cpp"], target), _LORA_SIGNATURES)


def load_bfloat_packing(cache: CompileCache, target: str = "native") -> None:
    _bind(cache, _library(cache, ["bfloat_packing.cpp"], target), _PACKING_SIGNATURES)


def load_bfloat(cache: CompileCache, bits: int, group: int, target: str = "native") -> None:
    rounds = group != EXACT_GROUP
    defines = (f"-DWEIGHT_BITS={bits}", f"-DROUND_ROWS={rounds:d}")
    offered = processor.bfloat_variants(rounds, with_tiles=group == ROUNDING_GROUP)
    variants = [Variant(name, defines + own) for name, own in offered]
    library = _best_library(cache, "bfloat.cpp", target, variants)
    _bind(cache, library, {"bfloat_linear": _MATMUL}, f"_{bits}_{group}")


def load_int16(cache: CompileCache, target: str = "native") -> None:
    library = _best_library(cache, "int16.cpp", target, processor.INT16_VARIANTS)
    _bind(cache, library, {"int16_linear": _MATMUL})


def matmul_kernel(bits: int, group: int) -> NativeKernel:
    if bits == INT16_BITS:
        return kernels["int16_linear"]
    if bits in BFLOAT_BITS:
        return kernels[f"bfloat_linear_{bits}_{group}"]
    return kernels[f"quantized_linear_{bits}" if bits else "packed_linear"]


def _best_library(cache: CompileCache, source: str, target: str, variants: Sequence[Variant]) -> ctypes.CDLL:
    """Some variants have never run on hardware, so each must first agree with plain loops."""
    dropped: dict[str, CompilationError] = {}
    for variant in variants:
        try:
            library = _library(cache, [source], target, variant.defines, self_check=True)
        except CompilationError as error:  # Even with no compiler, the next may be in the cache.
            dropped[variant.name] = error
            continue
        for name, reason in dropped.items():
            logger.warning(
                "Dropping the %s kernels of %s for the slower %s ones. %s", name, source, variant.name, reason
            )
        return library
    raise dropped[variants[-1].name]


def _library(
    cache: CompileCache,
    sources: Sequence[str],
    target: str,
    defines: Sequence[str] = (),
    self_check: bool = False,
) -> ctypes.CDLL:
    files = [*(_FOLDER / name for name in sources), *sorted(_FOLDER.glob("*.h"))]
    defines = [f"-DVECTOR_LANES={processor.vector_lanes()}", *defines]
    return load_library("kernels", files, cache, target, defines, self_check)


def _bind(cache: CompileCache, library: ctypes.CDLL, signatures: Mapping[str, str], suffix: str = "") -> None:
    launcher = Launcher.of(cache)
    ctypes.c_void_p.in_dll(library, "team_runner").value = launcher.team_runner
    ctypes.c_void_p.in_dll(library, "stream_noter").value = launcher.stream_noter
    for name, letters in signatures.items():
        kernels[name + suffix] = NativeKernel(launcher, library, name, letters)

"""What this processor can do, and so which variants of the kernels suit it."""

import ctypes
import functools
import logging
from typing import NamedTuple

from compilation.cache.factors import cpu_features

logger = logging.getLogger(__name__)

# Linux's arch_prctl on x86-64, with ARCH_REQ_XCOMP_PERM and the number of the tiles' state.
_ASK_FOR_TILES = (158, 0x1023, 18)


class Variant(NamedTuple):
    name: str
    defines: tuple[str, ...] = ()


_AMX, _VECTORS, _PLAIN = Variant("AMX", ("-DAMX",)), Variant("vector"), Variant("plain", ("-DPLAIN",))
INT16_VARIANTS = (_VECTORS, _PLAIN)


def _has(*features: str) -> bool:
    return not set(cpu_features().split()).isdisjoint(features)


@functools.cache
def vector_lanes() -> int:
    """Decided here and not by the compiler, so that weights can be packed while the kernels are built."""
    return 16 if _has("avx512f") else 8 if _has("avx2") else 4


def panel_width() -> int:
    """Output features in a panel of packed weights."""
    return 2 * vector_lanes()


def gains_from_12_bits() -> bool:
    """Whether it unpacks them faster than memory delivers them."""
    return _has("avx512bw" if vector_lanes() == 16 else "avx2")


def has_integer_dots() -> bool:
    """Whether int8_dot.h has instructions for it, with which int8 rows beat fp32 ones."""
    return gains_from_12_bits() or _has("asimddp")


def gains_from_int16() -> bool:
    """Without VNNI, AVX-512 adds the products on the two ports that multiply, and so gains nothing."""
    return _has("avx512_vnni" if vector_lanes() == 16 else "avx2")


def has_bfloat_dots() -> bool:
    return _has("avx512_bf16", "bf16") or has_bfloat_tiles()


def has_bfloat_tiles() -> bool:
    return _has_tiles("amx_bf16")


def is_zen_5() -> bool:
    """Or a later core. Only AMD's processors have the first feature."""
    return _has("sse4a") and _has("avx512_vp2intersect")


def has_tiles_and_dots() -> bool:
    return _has("avx512_bf16") and has_bfloat_tiles()


def bfloat_variants(rounds_rows: bool, with_tiles: bool = True) -> list[Variant]:
    """The best comes first."""
    if not rounds_rows:
        return [_VECTORS, _PLAIN]
    dots = [Variant("bf16", ("-DBFLOAT_DOTS",))] * _has("avx512_bf16", "bf16")
    return [*[_AMX] * (with_tiles and has_bfloat_tiles()), *dots, _VECTORS, _PLAIN]


def quantized_variants() -> list[Variant]:
    return [*[_AMX] * _has_tiles("amx_int8"), _VECTORS, _PLAIN]


def _has_tiles(feature: str) -> bool:
    return _has(feature) and vector_lanes() == 16 and _may_use_tiles()


@functools.cache
def _may_use_tiles() -> bool:
    is_allowed = ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0
    if not is_allowed:
        logger.warning(
            "This processor has AMX, but the system does not allow its use. That takes Linux 5.16."
        )
    return is_allowed

"""How keys and values are encoded in a cache.

In int8, and in FP8, whose tensors are uint8, each is followed by the bytes of its scale, as `quantized` lays
them out. An int8 cache may give its keys twice the codes. The second half then holds what rounding left of
each feature, in finer steps.

A float16 cache may give its keys two more features: the key's exponent and the value's. Each is stored
divided by 2 to that power, so that none is clipped or flushed to zero. The exponent is 0 for all that float16
holds well as it is.
"""

import torch
from torch import Tensor

from compilation.ops.quantized import (
    SCALE_BYTES,
    from_scaled_fp8,
    from_scaled_int8,
    to_scaled_fp8,
    to_scaled_int8,
    trailing_scales,
)

EXPONENT_FEATURES = 2
_FINE_STEPS = 254
# A head whose largest feature lies outside these is scaled, so that it comes just under 2**15.
_LEAST_UNSCALED, _MOST_UNSCALED, _SCALED_EXPONENT = 2.0**-12, 65504.0, 15


def to_cache(key: Tensor, value: Tensor, key_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes as the caches do, and leaves them unchanged."""
    dtype, key, value = key_cache.dtype, key.float(), value.float()
    if dtype == torch.int8:
        is_double = key_cache.shape[-1] > key.shape[-1] + SCALE_BYTES
        return (_to_double_int8 if is_double else to_scaled_int8)(key), to_scaled_int8(value)
    if dtype == torch.uint8:
        return to_scaled_fp8(key), to_scaled_fp8(value)
    if key_cache.shape[-1] == key.shape[-1]:
        limit = torch.finfo(dtype).max  # it saturates instead of storing infinity
        return key.clamp(-limit, limit).to(dtype), value.clamp(-limit, limit).to(dtype)
    exponents = _exponent(key), _exponent(value)
    stored_key = torch.cat([key / exponents[0].exp2(), *exponents], dim=-1)
    return stored_key.to(dtype), (value / exponents[1].exp2()).to(dtype)


def from_cache(keys: Tensor, values: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    """In fp32."""
    if keys.dtype == torch.int8:
        coarse, *fine = from_scaled_int8(keys).split(key_size, dim=-1)
        return coarse + fine[0] / _FINE_STEPS if fine else coarse, from_scaled_int8(values)
    if keys.dtype == torch.uint8:
        return from_scaled_fp8(keys), from_scaled_fp8(values)
    if keys.shape[-1] == key_size:
        return keys.float(), values.float()
    keys, key_exponents, value_exponents = keys.float().split([key_size, 1, 1], dim=-1)
    return keys * key_exponents.exp2(), values * value_exponents.exp2()


def _to_double_int8(x: Tensor) -> Tensor:
    stored = to_scaled_int8(x)
    codes, scales = stored[..., :-SCALE_BYTES], trailing_scales(stored)
    left = x * torch.where(scales > 1e-32, 1 / scales, 0) - codes
    fine = (left * _FINE_STEPS).clamp(-127, 127).round().to(torch.int8)
    return torch.cat([codes, fine, stored[..., -SCALE_BYTES:]], dim=-1)


def _exponent(x: Tensor) -> Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    too_small = (largest < _LEAST_UNSCALED) & (largest > 0)
    too_large = (largest > _MOST_UNSCALED) & largest.isfinite()
    exponent = (largest.frexp().exponent - _SCALED_EXPONENT).clamp(min=-126)
    return torch.where(too_small | too_large, exponent, 0).float()

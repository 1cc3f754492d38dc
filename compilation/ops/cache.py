"""How keys and values are encoded in a cache.

In int8, each is followed by the bytes of its scale, as `quantized` lays them out. A float16 cache may give
its keys two more features: the key's exponent and the value's. Each is stored divided by 2 to that power, so
that none is clipped or flushed to zero. The exponent is 0 for all that float16 holds well as it is.
"""

import torch
from torch import Tensor

from compilation.ops.quantized import from_scaled_int8, to_scaled_int8

EXPONENT_FEATURES = 2
# A head whose largest feature lies outside these is scaled, so that it comes just under 2**15.
_LEAST_UNSCALED, _MOST_UNSCALED, _SCALED_EXPONENT = 2.0**-12, 65504.0, 15


def to_cache(key: Tensor, value: Tensor, key_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes as the caches do, and leaves them unchanged."""
    dtype, key, value = key_cache.dtype, key.float(), value.float()
    if dtype == torch.int8:
        return to_scaled_int8(key), to_scaled_int8(value)
    if key_cache.shape[-1] == key.shape[-1]:
        limit = torch.finfo(dtype).max  # it saturates instead of storing infinity
        return key.clamp(-limit, limit).to(dtype), value.clamp(-limit, limit).to(dtype)
    exponents = _exponent(key), _exponent(value)
    stored_key = torch.cat([key / exponents[0].exp2(), *exponents], dim=-1)
    return stored_key.to(dtype), (value / exponents[1].exp2()).to(dtype)


def from_cache(keys: Tensor, values: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    """In fp32."""
    if keys.dtype == torch.int8:
        return from_scaled_int8(keys), from_scaled_int8(values)
    if keys.shape[-1] == key_size:
        return keys.float(), values.float()
    keys, key_exponents, value_exponents = keys.float().split([key_size, 1, 1], dim=-1)
    return keys * key_exponents.exp2(), values * value_exponents.exp2()


def _exponent(x: Tensor) -> Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    too_small = (largest < _LEAST_UNSCALED) & (largest > 0)
    too_large = (largest > _MOST_UNSCALED) & largest.isfinite()
    exponent = (largest.frexp().exponent - _SCALED_EXPONENT).clamp(min=-126)
    return torch.where(too_small | too_large, exponent, 0).float()

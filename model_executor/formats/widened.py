"""A matrix in another floating-point type than the model's others."""

from dataclasses import dataclass, replace

import torch

from model_executor.formats.base import Matrix, MatrixShape, Storage
from model_executor.formats.floats import float_matrix


@dataclass(frozen=True)
class Floats:
    dtype: torch.dtype

    def __call__(self, shape: MatrixShape, storage: Storage) -> Matrix:
        # Only the CPU's matmuls widen what they read. Other kernels need one type throughout.
        is_free = storage.device.type != "cuda" and storage.ops.backend != "triton"
        return float_matrix(shape, replace(storage, weight_dtype=self.dtype) if is_free else storage)

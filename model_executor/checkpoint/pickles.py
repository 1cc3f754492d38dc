"""Weights that torch.save wrote."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from model_executor.checkpoint.base import CheckpointError, TensorHeader

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "int64": "I64",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def is_pickle(filename: str) -> bool:
    return filename.endswith(".bin")


def load_pickle(path: Path) -> dict[str, "Tensor"]:
    """Runs none of the file's code. The tensors are mapped, unless a torch before 1.6 wrote them."""
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle may raise anything.
        is_code = "Unsupported global" in str(error) or "GLOBAL" in str(error)
        raise CheckpointError(
            f"{path} holds more than tensors, and loading that could run code; save the model as safetensors"
            if is_code
            else f"{path} is truncated or damaged ({type(error).__name__}); download it again"
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        for name, tensor in content.items()
    ):
        raise CheckpointError(f"{path} must hold a state dict: dense tensors by name, and nothing else")
    return {name: tensor.detach() for name, tensor in content.items()}


def pickled_headers(path: Path) -> dict[str, TensorHeader]:
    return {
        name: TensorHeader(tuple(tensor.shape), _DTYPES.get(str(tensor.dtype)[6:], str(tensor.dtype)))
        for name, tensor in load_pickle(path).items()
    }

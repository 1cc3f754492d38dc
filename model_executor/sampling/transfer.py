"""Copies between host and device that never make the host wait. On CPU an upload copies nothing."""

import struct
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def int32_array(values: list[int]) -> np.ndarray:
    """Twice as fast as `np.array`, and read-only."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_into(buffer: Tensor, values: np.ndarray) -> Tensor:
    """Returns the part of the buffer that they fill."""
    tensor, part = torch.from_numpy(values), buffer if len(values) == len(buffer) else buffer[: len(values)]
    return part.copy_(tensor.pin_memory() if buffer.is_cuda else tensor, non_blocking=True)


def start_download(tensor: Tensor) -> Tensor:
    """The result is in pinned memory, and may be read once a later `mark_queue` has been waited for."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def mark_queue(tensor: Tensor) -> Callable[[], None]:
    """Returns a function that waits for the work queued so far on the tensor's device, and no later work."""
    if tensor.is_cuda:
        return torch.cuda.current_stream(tensor.device).record_event().synchronize
    return lambda: None

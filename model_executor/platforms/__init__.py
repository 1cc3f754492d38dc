"""Each device fills in its own defaults. torch is imported only to look for a GPU."""

from compilation.errors import ConfigError
from model_executor.platforms.base import Platform
from model_executor.platforms.cpu import CpuPlatform
from model_executor.platforms.cuda import CudaPlatform

__all__ = ["CpuPlatform", "CudaPlatform", "Platform", "detect_platform"]


def detect_platform(device: str) -> Platform:
    """The platform for `device`: auto, cpu or cuda."""
    if device == "cpu":
        return CpuPlatform()
    import torch

    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return CudaPlatform(gpu.name, gpu.total_memory, (gpu.major, gpu.minor), torch.cuda.device_count())
    if device == "auto":
        return CpuPlatform()
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    else:
        cause = "torch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES"
    raise ConfigError(f"device is cuda, but {cause}, or set device to cpu or auto.")

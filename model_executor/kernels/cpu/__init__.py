"""The C++ kernels. Importing this registers them; `load` builds them, and must come before the first call."""

from model_executor.kernels.cpu import ops as ops
from model_executor.kernels.cpu.library import load, panel_width

__all__ = ["load", "panel_width"]

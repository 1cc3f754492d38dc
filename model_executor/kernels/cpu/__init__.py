"""The C++ kernels. Importing this registers them; `load` builds them, and must come before the first call."""

from model_executor.kernels.cpu import encoder as encoder
from model_executor.kernels.cpu import lora as lora
from model_executor.kernels.cpu import matmul as matmul
from model_executor.kernels.cpu import ops as ops
from model_executor.kernels.cpu import recurrent as recurrent
from model_executor.kernels.cpu.library import (
    load,
    load_attention,
    load_bfloat,
    load_bfloat_packing,
    load_encoder,
    load_experts,
    load_floats,
    load_int16,
    load_lora,
    load_on_demand,
    load_quantized,
    load_recurrent,
    load_rows,
)
from model_executor.kernels.cpu.processor import panel_width

__all__ = [
    "load",
    "load_attention",
    "load_bfloat",
    "load_bfloat_packing",
    "load_encoder",
    "load_experts",
    "load_floats",
    "load_int16",
    "load_lora",
    "load_on_demand",
    "load_quantized",
    "load_recurrent",
    "load_rows",
    "panel_width",
]

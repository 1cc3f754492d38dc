"""Where the GPU's tests and stages run. A rehearsal has Triton's interpreter, whose bf16 is wrong."""

import importlib
import os

import torch

from tests.support.kernel_cases import Target

importlib.import_module("model_executor.kernels.triton")

REHEARSING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSING else "cuda"
HALF = Target("triton", DEVICE, torch.float16 if REHEARSING else torch.bfloat16)
# An engine's options. On a GPU they are the defaults.
TRITON = {
    "device": DEVICE,
    "kernel_backend": "triton",
    "attention_backend": "triton",
    "async_scheduling": True,
}


def stand_in_if_rehearsing(monkeypatch):
    if REHEARSING:
        importlib.import_module("tests.support.stand_ins.cuda_graph").install(monkeypatch)

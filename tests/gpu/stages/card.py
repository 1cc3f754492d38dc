"""Records the GPU, with its bandwidth and matmul rate as measured."""

import triton

from compiled_llm.explain import machine
from tests.gpu.device import DEVICE
from tests.gpu.stages.common import arguments, record

if __name__ == "__main__":
    record(arguments().results, "card", **machine.describe(DEVICE), triton=triton.__version__)

"""Names for the parts of a step in a torch.profiler trace."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from compilation.torch_internals import profiler_enabled

_UNLABELLED = nullcontext()


def label(name: str) -> AbstractContextManager[Any]:
    """`record_function` costs microseconds even when no profiler runs."""
    return torch.profiler.record_function(name) if profiler_enabled() else _UNLABELLED

"""Names for the parts of a step, which a torch.profiler trace shows and a listener can time."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from compilation.torch_internals import profiler_enabled

Listeners = Mapping[str, AbstractContextManager[Any]]

_UNLABELLED = nullcontext()
_listeners: ContextVar[Listeners | None] = ContextVar("listeners", default=None)


def label(name: str) -> AbstractContextManager[Any]:
    """`record_function` costs microseconds even when no profiler runs."""
    if listeners := _listeners.get():
        return listeners.get(name, _UNLABELLED)
    return torch.profiler.record_function(name) if profiler_enabled() else _UNLABELLED


@contextmanager
def listening(listeners: Listeners) -> Iterator[None]:
    """In this thread, each listener surrounds the label of its name. That costs far less than a trace."""
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)

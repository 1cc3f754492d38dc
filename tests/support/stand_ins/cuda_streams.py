"""A strict stand-in for CUDA's streams and events, over CPU tensors.

It notes a fault if a side stream touches a guarded tensor before it has waited for an event of the steps'
stream, or is left with work that nobody has waited for.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode


class _Stream(TorchFunctionMode):
    def __init__(self, state):
        super().__init__()
        self._state, self.has_waited, self.is_busy = state, False, False

    def wait_event(self, event):
        self.has_waited = event is self._state.event

    def synchronize(self):
        self.is_busy = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor) and args[0].data_ptr() in self._state.guarded:
            self.is_busy = True
            if not self.has_waited:
                self._state.faults.append(f"{function.__name__} may overtake a step")
        return function(*args, **(kwargs or {}))


def install(monkeypatch):
    state = SimpleNamespace(faults=[], guarded=set(), event=object())
    state.guard = lambda tensors: state.guarded.update(tensor.data_ptr() for tensor in tensors)

    @contextlib.contextmanager
    def on(stream):
        stream.has_waited = False
        with stream:
            yield
        if stream.is_busy:
            state.faults.append("a step may overtake a copy")

    monkeypatch.setattr(torch.cuda, "Stream", lambda _: _Stream(state))
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: state.event)
    )
    return state

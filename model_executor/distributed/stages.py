"""Carries a step's rows from a rank to the one in the same place of the next stage."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model_executor.config import ShardConfig


class StageLinks:
    def __init__(self, shard: ShardConfig) -> None:
        own = dist.get_rank()
        self._before, self._after, self._stages = own - shard.size, own + shard.size, len(shard.partition)
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._expected: tuple[Any, Tensor] | None = None

    def send(self, rows: Tensor) -> None:
        # The engine has no more steps in flight than stages, so the oldest of these has arrived.
        if len(self._sending) == self._stages:
            self._sending.popleft()[0].wait()
        copy = rows.clone(memory_format=torch.contiguous_format)
        self._sending.append((dist.isend(copy, self._after), copy))

    def receive(self, buffer: Tensor, num_rows: int) -> None:
        if buffer.is_cuda:
            dist.recv(buffer[:num_rows], self._before)
            return
        # Gloo sends only to a receiver that has asked. Were that to come second, the rows would wait for a
        # background thread of the sender, whose cores are busy with its next step. So room for the largest
        # step is always on offer, of which a smaller one fills the beginning.
        transfer, room = self._expected or self._expect(torch.empty_like(buffer))
        transfer.wait()
        buffer[:num_rows] = room[:num_rows]
        self._expected = self._expect(room)

    def _expect(self, room: Tensor) -> tuple[Any, Tensor]:
        return dist.irecv(room, self._before), room

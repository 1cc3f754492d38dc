"""Gives back the memory of weights and caches. The tensors stay the same objects, with the same shapes."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kv.tensors import release_pages
from model_executor.layers.context import BuildContext
from model_executor.loader.memory import HugePageAllocator


class Memory(Protocol):
    """Each method may be called again, or out of turn, to no effect."""

    # Whether tensors come back at other addresses, which spoils captured graphs.
    moves: bool

    def release_caches(self) -> None: ...

    def release_weights(self, keep: bool) -> None: ...

    def restore_caches(self) -> None: ...

    def restore_weights(self) -> None: ...


def memory_of(context: BuildContext, weights: Sequence[Tensor], caches: Sequence[Tensor]) -> Memory:
    if isinstance(context.allocate, HugePageAllocator):
        return HostMemory(context.allocate, caches)
    return DeviceMemory(weights, caches)


class HostMemory:
    """The pages go and the addresses stay. A page comes back when it is next written."""

    moves = False

    def __init__(self, weights: HugePageAllocator, caches: Sequence[Tensor]) -> None:
        self._weights, self._caches = weights, caches

    def release_caches(self) -> None:
        for cache in self._caches:
            release_pages(cache)

    def release_weights(self, keep: bool) -> None:
        if not keep:
            self._weights.release()

    def restore_caches(self) -> None:
        pass

    def restore_weights(self) -> None:
        pass


class DeviceMemory:
    """Storages shrink to nothing and grow again."""

    moves = True

    def __init__(self, weights: Sequence[Tensor], caches: Sequence[Tensor]) -> None:
        self._weights, self._caches = (
            [(tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in tensors]
            for tensors in (weights, caches)
        )
        # By the weight's index.
        self._on_host: dict[int, torch.UntypedStorage] = {}

    def release_caches(self) -> None:
        for storage, _ in self._caches:
            storage.resize_(0)

    def release_weights(self, keep: bool) -> None:
        if not keep:
            self._on_host.clear()
        for index, (storage, size) in enumerate(self._weights):
            if keep and storage.nbytes():
                self._on_host[index] = torch.UntypedStorage(size).copy_(storage)
            storage.resize_(0)

    def restore_caches(self) -> None:
        for storage, size in self._caches:
            if not storage.nbytes():
                storage.resize_(size).fill_(0)

    def restore_weights(self) -> None:
        for index, (storage, size) in enumerate(self._weights):
            if not storage.nbytes():
                storage.resize_(size)
            if index in self._on_host:
                storage.copy_(self._on_host[index])
                del self._on_host[index]

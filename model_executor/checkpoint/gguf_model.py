"""The metadata and the tensors of a model in one or more GGUF files."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from model_executor.checkpoint.base import CheckpointError
from model_executor.checkpoint.gguf_header import Header, Read, StoredTensor, Strings, read_header

_REQUIRED: Any = object()


class Shard(NamedTuple):
    filename: str
    header: Header
    read: Read


def local_shard(path: Path, filename: str) -> Shard:
    def read(offset: int, count: int) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error

    status = path.stat()
    version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return Shard(filename, cached_header(str(path), status.st_size, version, read), read)


def cached_header(name: str, size: int, version: object, read: Read) -> Header:
    """A start asks for it several times."""
    if not (slot := _slot(name, size, version)):
        slot.append(read_header(name, size, read))
    return slot[0]


@functools.lru_cache(maxsize=32)
def _slot(*_: object) -> list[Header]:
    return []


class GGUFModel:
    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        self.name, self.metadata = name, shards[0].header.metadata
        self.shard_of = {tensor: shard for shard in shards for tensor in shard.header.tensors}
        self.tensors = {tensor: shard.header.tensors[tensor] for tensor, shard in self.shard_of.items()}
        if (count := self.value("split.count", int, 0) or 1) != len(shards):
            raise CheckpointError(
                f"{name!r} says that its model has {count} files, but its name says {len(shards)}. "
                "Their names must end as llama.cpp wrote them, as in -00001-of-00002.gguf"
            )
        expected = self.value("split.tensors.count", int, len(self.tensors))
        if not expected == len(self.tensors) == sum(len(shard.header.tensors) for shard in shards):
            raise CheckpointError(f"the files of {name!r} are not of one split; download them again")
        self.architecture = self.value("general.architecture", str)

    def value(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata and default is not _REQUIRED:
            return default
        value = self.metadata.get(key)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            found = "it has none" if value is None else f"it is {value!r:.60}"
            raise CheckpointError(f"{self.name!r} needs one {kind.__name__} for {key}, but {found}")
        return value

    def setting(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        """Of the architecture."""
        return self.value(f"{self.architecture}.{key}", kind, default)

    def checksum_of(self, prefix: str) -> str:
        """Of the metadata whose keys begin so."""
        digest = xxhash.xxh3_128()
        for key, value in self.metadata.items():
            if key.startswith(prefix):
                digest.update(key.encode())
                digest.update(
                    bytes(value) if isinstance(value, Strings | np.ndarray) else repr(value).encode()
                )
        return digest.hexdigest()

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name!r} lacks the tensor {name}")
        return self.tensors[name]

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        """The bytes of each row, of the whole tensor or of one matrix in a stack."""
        tensor = self.tensor(name)
        offset, size, shape = tensor.offset, tensor.nbytes, tensor.shape[:-1]
        if index is not None:
            offset, size, shape = offset + index * (size // shape[0]), size // shape[0], shape[1:]
        if len(data := self.shard_of[name].read(offset, size)) != size:
            raise CheckpointError(f"{self.name!r} became shorter while it was read")
        return np.frombuffer(data, np.uint8).reshape(*shape, tensor.row_bytes)

    def numbers(self, name: str) -> list[float]:
        if (tensor := self.tensor(name)).kind != "F32" or tensor.nbytes > 1 << 16:
            raise CheckpointError(f"{name} in {self.name!r} must be a short vector of F32")
        return self.read(name).view("<f4").ravel().tolist()

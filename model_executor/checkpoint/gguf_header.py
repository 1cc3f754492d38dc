"""Reads the header of one GGUF file.

The `gguf` package's reader takes seconds over a vocabulary and trusts every count, so we use only its types.
"""

import math
import struct
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from model_executor.checkpoint.base import CheckpointError

# Gives as many bytes as it is asked for, from an offset.
Read = Callable[[int, int], bytes]

MAGIC = b"GGUF"
# The largest vocabularies take 16 MiB.
_MOST_HEADER_BYTES, _MOST_ENTRIES, _MOST_STRINGS = 64 << 20, 1 << 16, 1 << 21
_FIRST_READ = 1 << 20
_FORMATS = {
    GGUFValueType[name]: letter
    for name, letter in zip(
        (
            "UINT8",
            "INT8",
            "UINT16",
            "INT16",
            "UINT32",
            "INT32",
            "UINT64",
            "INT64",
            "FLOAT32",
            "FLOAT64",
            "BOOL",
        ),
        "BbHhIiQqfd?",
        strict=True,
    )
}
_LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    # Outermost first, as torch has it.
    shape: tuple[int, ...]
    kind: str
    offset: int
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class Strings:
    """An array of them, each decoded when it is asked for."""

    def __init__(self, data: bytes, ends: "array[int]") -> None:
        self._data, self._ends = data, ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._data[self._ends[index] + _LENGTH.size : self._ends[index + 1]].decode(errors="replace")

    def __bytes__(self) -> bytes:
        return self._data

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def read_header(name: str, size: int, read: Read) -> Header:
    """Also refuses a file that is too short for its tensors."""
    cursor = _Cursor(name, size, read)
    if size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        raise CheckpointError(f"{name} is no GGUF file, as it does not begin with GGUF; download it again")
    if (version := cursor.number("I")) not in (2, 3):
        kind = f"of version {version}" if version & 0xFFFF else "for big-endian machines"
        raise CheckpointError(f"{name} is a GGUF file {kind}; only little-endian versions 2 and 3 are read")
    num_tensors, num_keys = cursor.count("tensors", _MOST_ENTRIES), cursor.count("keys", _MOST_ENTRIES)
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(num_keys)}
    tensors = dict(cursor.tensor() for _ in range(num_tensors))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged(f"its alignment is {alignment!r:.40}")
    if len(tensors) < num_tensors:
        raise cursor.damaged("two of its tensors have one name")
    start, end = cursor.position + -cursor.position % alignment, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise cursor.damaged(f"the tensor {key!r:.80} overlaps another")
        if start + (end := tensor.offset + tensor.nbytes) > size:
            raise cursor.damaged(f"it has {size} bytes, but the tensor {key!r:.80} ends at {start + end}")
    return Header(metadata, {key: each._replace(offset=start + each.offset) for key, each in tensors.items()})


class _Cursor:
    def __init__(self, name: str, size: int, read: Read) -> None:
        self._name, self._size, self._read = name, size, read
        self._data, self.position, self._strings_left = b"", 0, _MOST_STRINGS

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._name} is truncated or damaged: {reason}; download it again")

    def _reach(self, end: int) -> None:
        if end <= len(self._data):
            return
        if end > (limit := min(self._size, _MOST_HEADER_BYTES)):
            raise self.damaged(f"its header reaches byte {end}, and cannot go beyond {limit}")
        stop = min(max(end, 2 * len(self._data), _FIRST_READ), limit)
        self._data += self._read(len(self._data), stop - len(self._data))
        if len(self._data) != stop:
            raise self.damaged("it changed while it was read")

    def take(self, count: int) -> bytes:
        self._reach(self.position + count)
        self.position += count
        return self._data[self.position - count : self.position]

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def count(self, what: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise self.damaged(f"its header claims {count} {what}")
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.number(self._letter(kind))
        if (kind := self.number("I")) == GGUFValueType.STRING:
            return self._strings(self.count("strings", self._strings_left))
        dtype = np.dtype(f"<{self._letter(kind)}")
        return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)

    def _letter(self, kind: Any) -> str:
        if kind not in _FORMATS:
            raise self.damaged(f"a value has the type {kind}")
        return _FORMATS[kind]

    def _strings(self, count: int) -> Strings:
        self._strings_left -= count
        start = end = self.position
        ends, data, length_at = array("q", [0]), self._data, _LENGTH.unpack_from
        for _ in range(count):
            if end + 8 > len(data):
                self._reach(end + 8)
                data = self._data
            end += 8 + length_at(data, end)[0]
            ends.append(min(end - start, _MOST_HEADER_BYTES))
        return Strings(self.take(end - start), ends)

    def tensor(self) -> tuple[str, StoredTensor]:
        name = self.text()
        if not 0 < (dims := self.number("I")) <= 4:
            raise self.damaged(f"the tensor {name!r:.80} has {dims} dimensions")
        shape, code = tuple(self.number("Q") for _ in range(dims))[::-1], self.number("I")
        if code not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"the tensor {name!r:.80} in {self._name} has the type {code}, which the gguf package "
                "does not know. Use a file of a usual type, such as Q4_K_M"
            )
        block, block_bytes = GGML_QUANT_SIZES[code]
        if shape[-1] % block or not all(shape):
            raise self.damaged(f"the tensor {name!r:.80} has the shape {list(shape)}")
        kind = GGMLQuantizationType(code).name
        return name, StoredTensor(shape, kind, self.number("Q"), shape[-1] // block * block_bytes)

"""Finds each tensor among a checkpoint's safetensors files or pickles."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError, TensorHeader
from model_executor.checkpoint.pickles import is_pickle, load_pickle, pickled_headers

# Opening a file parses its whole header, but one that stayed open would keep a second copy of the model
# resident. So it is opened anew after this much.
_BYTES_PER_MAPPING = 32 << 20


class Entry(NamedTuple):
    path: Path
    header: TensorHeader


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.entries: dict[str, Entry] = {}
        self._mapped: tuple[Path, Callable[[str], Tensor]] | None = None
        self._model = checkpoint.name
        self._bytes_read = 0
        shards, shard_of = checkpoint.weight_files()
        misplaced = {}
        for shard in shards:
            path = checkpoint.file(shard)
            assert path is not None
            for name, header in _headers_in(path).items():
                if shard_of.get(name, shard) != shard:
                    misplaced[name] = path
                elif name in self.entries:
                    raise CheckpointError(
                        f"{name} is stored twice, in {self.entries[name].path} and {path}, and the "
                        "index does not say which one counts"
                    )
                else:
                    self.entries[name] = Entry(path, header)
        self.headers = {name: entry.header for name, entry in self.entries.items()}
        if name := min(misplaced.keys() - self.entries.keys(), default=""):
            raise CheckpointError(
                f"the index of {checkpoint.name!r} puts {name} in {shard_of[name]}, but it is in "
                f"{misplaced[name].name}; the files may be of two different saves"
            )

    def read(self, name: str) -> Tensor:
        path = self.entries[name].path
        with _reading(path):
            # The oldest pickles cannot be mapped, so each is read once.
            is_spent = self._bytes_read > _BYTES_PER_MAPPING and (
                not is_pickle(path.name) or is_zipfile(path)
            )
            if self._mapped is None or self._mapped[0] != path or is_spent:
                self._mapped = None
                get = (
                    load_pickle(path).__getitem__
                    if is_pickle(path.name)
                    else safe_open(path, "pt").get_tensor
                )
                self._mapped, self._bytes_read = (path, get), 0
            tensor = self._mapped[1](name)
        self._bytes_read += tensor.nbytes
        return tensor

    def checked(self, name: str, dtypes: Collection[torch.dtype] | None, *shapes: tuple[int, ...]) -> Tensor:
        if name not in self.entries:
            raise CheckpointError(f"the weights of {self._model!r} lack the tensor {name}")
        tensor = self.read(name)
        if tensor.shape not in shapes:
            raise CheckpointError(
                f"{self.place_of(name)} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )
        if dtypes and tensor.dtype not in dtypes:
            raise CheckpointError(
                f"{self.place_of(name)} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}"
            )
        return tensor

    def place_of(self, name: str) -> str:
        return f"{name} in {self.entries[name].path}"


def _headers_in(path: Path) -> dict[str, TensorHeader]:
    if is_pickle(path.name):
        return pickled_headers(path)
    with _reading(path), safe_open(path, framework="pt") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        return {name: TensorHeader(tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from error

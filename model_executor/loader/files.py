"""Finds each tensor among a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError, TensorHeader

# Opening a file parses its whole header, but one that stayed open would keep a second copy of the model
# resident. So it is opened anew after this much.
_BYTES_PER_MAPPING = 32 << 20


class Entry(NamedTuple):
    path: Path
    key: str
    header: TensorHeader


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.entries: dict[str, Entry] = {}
        self._mapped: tuple[Path, Any] | None = None
        self._bytes_read = 0
        shards, shard_of = checkpoint.weight_files()
        misplaced = {}
        for shard in shards:
            path = checkpoint.file(shard)
            assert path is not None
            with _reading(path), safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    if shard_of.get(name, shard) != shard:
                        misplaced[name] = path
                    elif name in self.entries:
                        raise CheckpointError(
                            f"{name} is stored twice, in {self.entries[name].path} and {path}, and the "
                            "index does not say which one counts"
                        )
                    else:
                        part = file.get_slice(name)
                        self.entries[name] = Entry(
                            path, name, TensorHeader(tuple(part.get_shape()), part.get_dtype())
                        )
        if name := min(misplaced.keys() - self.entries.keys(), default=None):
            raise CheckpointError(
                f"the index of {checkpoint.name!r} puts {name} in {shard_of[name]}, but it is in "
                f"{misplaced[name].name}; the files may be of two different saves"
            )

    def read(self, name: str) -> Tensor:
        path, key, *_ = self.entries[name]
        with _reading(path):
            if self._mapped is None or self._mapped[0] != path or self._bytes_read > _BYTES_PER_MAPPING:
                self._mapped, self._bytes_read = (path, safe_open(path, framework="pt")), 0
            tensor = self._mapped[1].get_tensor(key)
        self._bytes_read += tensor.nbytes
        return tensor


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from error

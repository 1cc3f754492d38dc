"""Finds each tensor among a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError, TensorHeader
from model_executor.models.hf_config import HFConfig

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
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
        paths, shard_of = _weight_files(checkpoint)
        misplaced = {}
        for shard, path in paths.items():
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


def _weight_files(checkpoint: Checkpoint) -> tuple[dict[str, Path], dict[str, str]]:
    """The files that Transformers would choose, by name, and which of them the index gives each tensor."""
    chosen = HFConfig(checkpoint.read_json("config.json") or {}, checkpoint.name).get("transformers_weights")
    choices = [str(chosen)] if chosen else [_SINGLE, _INDEX]
    for filename in choices:
        if path := checkpoint.file(filename):
            break
    else:
        raise CheckpointError(
            f"{checkpoint.name!r} has no {' or '.join(choices)}. Pickled weights (.bin, .pt) can run code "
            "and are not loaded; save the model again as safetensors"
        )
    if not filename.endswith(".index.json"):
        return {filename: path}, {}
    shard_of = (checkpoint.read_json(filename) or {}).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise CheckpointError(f"{filename} of {checkpoint.name!r} has no valid weight_map")
    paths = {}
    for shard in sorted(set(shard_of.values())):
        if (path := checkpoint.file(shard)) is None:
            raise CheckpointError(
                f"{checkpoint.name!r} lacks {shard}, which its index names; download it again"
            )
        paths[shard] = path
    return paths, shard_of


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from error

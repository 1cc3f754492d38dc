"""The two files of an adapter that PEFT has saved."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from model_executor.checkpoint import Checkpoint

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


class AdapterError(ValueError):
    """An adapter's files are missing, damaged, or do not suit this engine."""


class AdapterFiles(NamedTuple):
    config: bytes
    weights: bytes

    @classmethod
    def read(cls, folder: str) -> "AdapterFiles":
        try:
            return cls(*(Path(folder, name).read_bytes() for name in (CONFIG_FILE, WEIGHTS_FILE)))
        except OSError as error:
            raise AdapterError(f"cannot read {error.filename}: {error.strerror}") from error

    def checksum(self) -> str:
        return "".join(xxhash.xxh3_128_hexdigest(content) for content in self)


def find_folder(checkpoint: Checkpoint) -> str:
    """Downloads the files if the adapter is on the Hub."""
    weights, config = checkpoint.file(WEIGHTS_FILE), checkpoint.file(CONFIG_FILE)
    if config is None:
        raise AdapterError(f"it has no {CONFIG_FILE}; give the folder that PEFT's save_pretrained wrote")
    if weights is None:
        raise AdapterError(
            f"it has no {WEIGHTS_FILE}. Pickled weights (.bin) can run code and are not loaded; save it "
            "again as safetensors"
        )
    return str(config.parent.absolute())


def stamp(folder: str) -> tuple[int, ...] | None:
    """Changes when a file is written again. None if one is gone."""
    try:
        found = [Path(folder, name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE)]
    except OSError:
        return None
    return tuple(value for file in found for value in (file.st_ino, file.st_size, file.st_ctime_ns))

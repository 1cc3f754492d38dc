"""The tiles that were measured fastest, by GPU and by the shape of the work.

`tiles.json` has those that ship with the package. `tuning` adds more, which then hold for the whole process,
as they describe its GPU and no engine. A launcher has a default for any shape that is not in the table.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch

SHIPPED = Path(__file__).with_name("tiles.json")

# A kernel's name, and then whatever its best tile depends on.
Shape = tuple[object, ...]


class Measured(NamedTuple):
    # The fields of the launcher's `Tiling`. None where the kernel lost to the launcher's other way.
    tile: list[int] | None
    microseconds: float
    # Of what runs where nothing was measured.
    default_microseconds: float


_table: dict[str, dict[str, Measured]] = {}


@functools.cache
def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


@functools.cache
def find(device: torch.device, shape: Shape) -> Measured | None:
    return _table.get(gpu_name(device), {}).get(_key(shape))


def record(device: torch.device, shape: Shape, measured: Measured) -> None:
    _table.setdefault(gpu_name(device), {})[_key(shape)] = measured
    find.cache_clear()


def load(path: Path) -> None:
    for gpu, entries in json.loads(path.read_text()).items():
        _table.setdefault(gpu, {}).update({key: Measured(**entry) for key, entry in entries.items()})
    find.cache_clear()


def save(path: Path) -> None:
    table = {gpu: {key: each._asdict() for key, each in entries.items()} for gpu, entries in _table.items()}
    path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


def _key(shape: Shape) -> str:
    return " ".join(str(part).removeprefix("torch.") for part in shape)


load(SHIPPED)

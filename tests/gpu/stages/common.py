"""What every stage's process needs."""

import argparse
import json
from pathlib import Path

from model_executor.kernels.triton import tiles
from tests.gpu.device import REHEARSING
from tests.gpu.stages.sizes import FULL, REHEARSAL

SIZES = REHEARSAL if REHEARSING else FULL


def arguments():
    """Also loads the tiles that earlier stages have measured."""
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    parser.add_argument("model", nargs="?", choices=SIZES.models)
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    if (args.results / "tiles.json").exists():
        tiles.load(args.results / "tiles.json")
    return args


def record(results, kind, **figures):
    """Adds a line to figures.jsonl."""
    print(line := json.dumps({"kind": kind, **figures}))
    with (results / "figures.jsonl").open("a") as file:
        file.write(line + "\n")


def recorded(results, kind):
    """The last such line, or None."""
    path = results / "figures.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return next((line for line in reversed(list(lines)) if line["kind"] == kind), None)

"""Origins of a program that only tracing reveals, and that its key therefore cannot hold.

They are stored with the program and compared when it is loaded: the source of traced modules outside the
project, and the declarations of other people's ops, which decide what the compiler may drop or reorder.
"""

import importlib
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch
from torch import fx

from compilation import torch_internals
from compilation.cache.entry import UnusableEntryError
from compilation.cache.factors import source_checksum
from compilation.ops import NAMESPACE


def find_dependencies(
    graph: fx.Graph, traced_files: Iterable[Path], covered: Collection[str]
) -> dict[str, str]:
    """`covered` names the packages that the key already accounts for."""
    files = set(map(str, traced_files))
    names = {
        f"module {name}"
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("__file__") in files and name.partition(".")[0] not in covered
    }
    ops = (node.target for node in graph.nodes if isinstance(node.target, torch_internals.OpOverload))
    names.update(f"op {op}" for op in ops if op.namespace not in ("aten", NAMESPACE))
    return {name: _fingerprint(name) for name in sorted(names)}


def check_dependencies(stored: Mapping[str, str]) -> None:
    for name, fingerprint in stored.items():
        if _fingerprint(name) != fingerprint:
            raise UnusableEntryError(f"the {name} has changed")


def _fingerprint(dependency: str) -> str:
    kind, name = dependency.split()
    try:
        if kind == "module":
            module = sys.modules.get(name) or importlib.import_module(name)
            return source_checksum([Path(str(module.__file__))])
        namespace, packet, overload = name.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        fake = source_checksum(torch_internals.fake_kernel_files(op))
        return f"{torch_internals.schema(op)} {op.tags} {fake}"
    except (ImportError, AttributeError, OSError):
        return "missing"

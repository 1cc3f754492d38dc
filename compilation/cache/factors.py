"""What goes into a cache key besides the config: the machine, the libraries and the source."""

import contextlib
import functools
import importlib
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from compilation.cache.entry import checksum


@functools.cache
def cpu_features() -> str:
    """Native code is built for this very processor, and would crash on a lesser one."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            name, _, features = line.partition(":")
            if name.strip() in ("flags", "Features"):
                return " ".join(sorted(features.split()))
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    return platform.processor()


def host_factors() -> dict[str, Any]:
    return {
        "system": [sys.platform, platform.machine(), *platform.libc_ver()],
        "cpu_features": cpu_features(),
    }


def library_factors(device: torch.device) -> dict[str, Any]:
    factors = {
        "python": sys.implementation.cache_tag,
        "torch": [torch.__version__, torch.version.git_version],
    }
    if device.type == "cpu":
        return {**factors, **host_factors(), "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    properties = torch.cuda.get_device_properties(device)
    gpu = [properties.major, properties.minor, properties.multi_processor_count]
    # Inductor writes the index into the code.
    return {
        **factors,
        "gpu": gpu,
        "gpu_index": device.index,
        "triton": importlib.import_module("triton").__version__,
    }


def source_checksum(paths: Iterable[Path]) -> str:
    """By content alone, so that it survives a move or a reinstall."""
    return checksum(b"\0".join(path.read_bytes() for path in paths))


@functools.cache
def package_checksum(name: str) -> str:
    """Read once, as the package's code is."""
    folder = Path(str(sys.modules[name].__file__)).parent
    return source_checksum(sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".cpp", ".h")))

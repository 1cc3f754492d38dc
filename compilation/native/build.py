"""Builds C++ sources into a shared library, through the compile cache."""

import ctypes
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from compilation.cache.factors import host_factors, source_checksum
from compilation.cache.store import CompileCache
from compilation.cache.workshop import run_in
from compilation.errors import CompilationError, CompilerNotFoundError

# No -ffast-math: it would let the compiler reorder sums differently for each tile size.
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fopenmp",
]
_FAILURE = "The C++ compiler failed; it must support C++17 and OpenMP. Name another in CXX, or use -O0."
_SELF_CHECK = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).passes_self_check() & 255)"


def find_compiler() -> list[str]:
    """The one that Inductor takes too."""
    command = shlex.split(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++"))
    if shutil.which(command[0]) is None:
        raise CompilerNotFoundError(
            f"Compiling needs a C++ compiler, and {command[0]} was not found. Install one (on Debian: "
            "apt install g++) or name it in CXX; -O0 (optimization_level=0) runs without."
        )
    return command


def compiler_version() -> int:
    """The major one."""
    version = subprocess.run([*find_compiler(), "-dumpversion"], capture_output=True, text=True).stdout
    major = version.strip().partition(".")[0]
    return int(major) if major.isdigit() else 0


def load_library(
    kind: str,
    sources: Sequence[Path],
    cache: CompileCache,
    target: str = "native",
    defines: Sequence[str] = (),
    self_check: bool = False,
) -> ctypes.CDLL:
    """`sources` are .cpp files and their headers; `target` is a processor, by the compiler's name for it.

    With `self_check`, a library is refused unless its `passes_self_check` returned true when it was built.
    """
    flags = [*_FLAGS, *defines, f"-march={target}" if platform.machine() == "x86_64" else f"-mcpu={target}"]
    factors = {"source": source_checksum(sources), "flags": flags, **host_factors()}

    def build(folder: Path) -> None:
        files = [source for source in sources if source.suffix == ".cpp"]
        run_compiler(folder, [*find_compiler(), *flags, "-shared", *files, "-o", folder / "library.so"])
        if self_check and not _passes_self_check(folder / "library.so"):
            (folder / "library.so").rename(folder / "failed")

    def load(folder: Path) -> ctypes.CDLL | None:
        return None if (folder / "failed").exists() else ctypes.CDLL(str(folder / "library.so"))

    if (library := cache.fetch(kind, factors, build, load, find_compiler)) is None:
        raise CompilationError(
            "The kernels failed their comparison with plain code on this processor. After "
            "`compiled-llm cache clear`, they are tried again."
        )
    return library


def _passes_self_check(library: Path) -> bool:
    """In a process of its own, since it may crash. Raises if it ends for a reason that says nothing of it."""
    command = [sys.executable, "-I", "-S", "-c", _SELF_CHECK, str(library)]
    result = run_in(library.parent, command)
    crashed = -result.returncode in (
        signal.SIGILL,
        signal.SIGSEGV,
        signal.SIGBUS,
        signal.SIGFPE,
        signal.SIGABRT,
    )
    if result.returncode and not crashed:
        raise CompilationError(
            f"The kernels' check ended with status {result.returncode}. {result.stderr[-500:]}"
        )
    return result.stdout == "1\n"


def run_compiler(folder: Path, command: Sequence[str | Path], failure: str = _FAILURE) -> None:
    """`folder` is the one that the compile cache has given to this build."""
    result = run_in(folder, command)
    if result.returncode:
        raise CompilationError(f"{failure}\n{shlex.join(map(str, command))}\n{result.stderr[-2000:]}")

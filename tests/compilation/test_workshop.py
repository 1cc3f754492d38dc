"""However a build ends, no compiler stays running and no temporary folder stays behind."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from compilation.cache.store import CompileCache
from compilation.cache.workshop import AbandonedError, Workshop
from compilation.config import CompilationConfig
from compilation.native.build import load_library

pytestmark = pytest.mark.compiles

BUILD = """
import pathlib
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.native.build import load_library
load_library("kernels", [pathlib.Path("/dev/null")], CompileCache(CompilationConfig(enable_cache=False)))
"""


class StuckCompiler:
    """As g++ does, it has a child and a temporary file. It never ends a build that has this word."""

    def __init__(self, folder, word):
        self.temporary, self._fifo, self.path = folder / "tmp", folder / "fifo", folder / "g++"
        self.temporary.mkdir()
        os.mkfifo(self._fifo)
        self.path.write_text(
            f'#!/bin/sh\ncase "$*" in *{word}*) ;; *) exec g++ "$@";; esac\n'
            f'touch "$TMPDIR/half.s"\nsleep 600 &\necho $$ $! > {self._fifo}\nwait\n'
        )
        self.path.chmod(0o755)
        self.variables = {"CXX": str(self.path), "TMPDIR": str(self.temporary)}

    def wait_until_stuck(self):
        self._processes = [psutil.Process(int(pid)) for pid in self._fifo.read_text().split()]
        assert list(self.temporary.glob("*/half.s"))

    def leftovers(self):
        def is_running(process):
            try:
                return process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        files = [path for path in self.temporary.iterdir() if not path.name.startswith("torchinductor_")]
        return [*filter(is_running, self._processes), *files]


def stop_when_stuck(compiler, arguments, number, **variables):
    environment = {**os.environ, **compiler.variables, **variables}
    with subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE) as process:
        compiler.wait_until_stuck()
        process.send_signal(number)
        process.communicate()  # The janitor has this pipe too.
    assert compiler.leftovers() == []
    return process.returncode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT], ids=lambda x: x.name)
def test_a_program_without_handlers(tmp_path, number):
    assert stop_when_stuck(StuckCompiler(tmp_path, "-shared"), ["-c", BUILD], number) == -number


@pytest.mark.parametrize(
    ("command", "stuck_at", "number", "status"),
    [
        ("generate", ".cpp", signal.SIGTERM, -signal.SIGTERM),
        pytest.param("generate", ".cpp", signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param("serve", "main.cpp", signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_command(tiny_llama, tmp_path, command, stuck_at, number, status):
    """Ours are built by background threads. Inductor's file is main.cpp."""
    flags = (
        ["--prompt", "hi", "-cc.mode=0"] if command == "generate" else ["--port", "0", "--host", "127.0.0.1"]
    )
    flags += ["-cc.pass_config.fuse_embedding=false"] * (stuck_at == "main.cpp")
    arguments = ["-m", "compiled_llm", command, tiny_llama, "--skip-tokenizer-init", *flags]
    caches = dict.fromkeys(["COMPILED_LLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path / "cache"))
    assert stop_when_stuck(StuckCompiler(tmp_path, stuck_at), arguments, number, **caches) == status


def test_a_failed_start_ends_its_builds_and_its_waits(tmp_path, monkeypatch):
    compiler, source = StuckCompiler(tmp_path, "-shared"), tmp_path / "toy.cpp"
    source.touch()
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setattr("tempfile.tempdir", str(compiler.temporary))
    builder, waiter = (CompileCache(CompilationConfig(cache_dir=str(tmp_path / "cache"))) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        building = pool.submit(load_library, "kernels", [source], builder)
        compiler.wait_until_stuck()
        waiting = pool.submit(load_library, "kernels", [source], waiter)
        for cache, work in ((waiter, waiting), (builder, building)):
            cache.abandon()
            assert isinstance(work.exception(), AbandonedError)
    assert compiler.leftovers() == [] and builder.entries() == []


def test_compilers_yield_to_the_process_whose_own_priority_stays(tmp_path):
    own = os.getpriority(os.PRIO_PROCESS, 0)
    (folder := tmp_path / "build").mkdir()
    # The priority is lowered just after the start, so the command waits for that.
    script = f'for _ in $(seq 1000); do [ "$(nice)" != {own} ] && break; sleep 0.01; done; nice'
    with Workshop(folder) as workshop:
        assert [int(workshop.run(["sh", "-c", script]).stdout) for _ in range(2)] == [min(own + 5, 19)] * 2
    assert os.getpriority(os.PRIO_PROCESS, 0) == own

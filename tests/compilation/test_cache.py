"""The store itself, and what decides a hit. Faults that need processes are in test_warm_start.py."""

import errno
import logging
import os
import shutil
import sys
import textwrap

import pytest
import torch

from compilation.cache import factors
from compilation.cache.store import CompileCache
from compilation.cache.temporary_root import temporary_root
from compilation.config import CompilationConfig
from compilation.errors import ToolchainError
from compilation.native.launch import Launcher
from tests.support.toys import WIDTH, compile_toy


class Shelf:
    def __init__(self, root, **options):
        self.root, self.builds = root, 0
        self.cache = CompileCache(CompilationConfig(cache_dir=str(root), **options))

    def fetch(self, **factors):
        def build(folder):
            self.builds += 1
            (folder / "code").write_text(str(factors) * 100)

        assert (
            self.cache.fetch("program", factors, build, lambda folder: (folder / "code").read_text())
            == str(factors) * 100
        )

    def entry(self):
        return self.cache.entries()[0].folder


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path / "cache")


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("compilation"), "propagate", True)
    caplog.set_level(logging.INFO, "compilation")
    return caplog


def test_a_miss_names_what_differs_from_the_nearest_entry(shelf, log):
    shelf.fetch(size=1, config={"eps": 0.1, "flag": True})
    shelf.fetch(size=2, config={"eps": 0.5, "flag": False})
    shelf.fetch(size=1, config={"eps": 0.2, "flag": True})
    assert log.messages[-1].endswith("differs in config.eps (0.1 there, 0.2 here).")
    shelf.fetch(size=1, config={"eps": 0.1, "flag": True})
    assert shelf.builds == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "code").write_text("{"),
        lambda entry: (entry / "code").write_bytes(bytes((entry / "code").stat().st_size)),
        lambda entry: (entry / "code").unlink(),
        lambda entry: (entry / "extra.so").touch(),
        lambda entry: (entry / "manifest.json").unlink(),
        lambda entry: (entry / "manifest.json").write_text("[1"),
        lambda entry: (entry / "manifest.json").write_text("[]"),
        lambda entry: (entry / "code").chmod(0o666),
        lambda entry: entry.chmod(0o777),
    ],
)
def test_a_damaged_entry_costs_a_warning_and_one_rebuild(shelf, log, damage):
    shelf.fetch(size=1)
    damage(shelf.entry())
    shelf.fetch(size=1)
    shelf.fetch(size=1)
    assert shelf.builds == 2
    assert [record.levelname for record in log.records if "Rebuilding" in record.message][:1] == ["WARNING"]


def test_a_world_writable_cache_is_not_loaded(shelf, log):
    shelf.fetch(size=1)
    shelf.root.chmod(0o777)
    shelf.fetch(size=1)
    assert shelf.builds == 2 and "every user can write" in log.text


def test_a_failed_build_shows_its_own_error_and_leaves_nothing(shelf):
    def build(folder):
        (folder / "half").touch()
        raise KeyError("the first error")

    for _ in range(2):
        with pytest.raises(KeyError, match="the first error"):
            shelf.cache.fetch("program", {"size": 1}, build, list)
    assert shelf.cache.entries() == []


def test_a_full_disk_costs_a_warning(shelf, log, monkeypatch):
    def full(source, target):
        target.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        shelf.fetch(size=1)
    assert "No space left" in log.text and shelf.cache.entries() == [] and shelf.cache.unstored == {"program"}
    shelf.fetch(size=1)
    assert len(shelf.cache.entries()) == 1


def test_a_full_temporary_folder_names_the_remedy(shelf):
    def build(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ToolchainError, match="TMPDIR"):
        shelf.cache.fetch("program", {"size": 1}, build, list)


def test_an_unwritable_folder_costs_a_warning(tmp_path, log):
    (tmp_path / "file").touch()
    Shelf(tmp_path / "file" / "cache").fetch(size=1)
    assert "Cannot store" in log.text and "Later starts" not in log.text


def test_a_moved_read_only_cache_hits(shelf, tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    shelf.fetch(size=1)
    moved = Shelf(shutil.copytree(shelf.root, tmp_path / "image"))
    shutil.rmtree(shelf.root)
    for name in ("os.utime", "os.mkdir", "filelock.FileLock.acquire"):  # root ignores permission bits
        monkeypatch.setattr(name, read_only)
    moved.fetch(size=1)
    assert moved.builds == 0


def test_the_size_limit_evicts_the_least_recently_used_and_spares_other_files(tmp_path):
    shelf = Shelf(tmp_path, cache_max_bytes=3000)
    (tmp_path / "photos").mkdir()
    for age, size in enumerate((1, 2)):
        shelf.fetch(size=size)
        os.utime(shelf.entry(), (age, age))
    shelf.fetch(size=1)
    shelf.fetch(size=3)
    assert sorted(entry.factors()["size"] for entry in shelf.cache.entries()) == ["1", "3"]
    shelf.cache.prune(-1)
    assert shelf.cache.entries() == [] and (tmp_path / "photos").exists()


@pytest.mark.compiles
def test_another_processor_is_a_clean_miss(tmp_path, monkeypatch):
    def scale(x, weight):
        return x * weight

    def start():
        cache = CompileCache(CompilationConfig(cache_dir=str(tmp_path)))
        Launcher(cache)
        return cache.misses.get("launcher"), compile_toy(scale, cache_dir=str(tmp_path))[1].cache_miss_reason

    start()
    assert start() == (None, None)
    monkeypatch.setattr(factors, "cpu_features", lambda: "sse sse2")
    assert all("cpu_features" in reason for reason in start())


@pytest.mark.compiles
def test_correcting_an_ops_declaration_recompiles(tmp_path):
    def fills(x, weight):
        out = torch.zeros_like(x)
        torch.ops.cache_test.fill(x, out)
        return out

    def run(schema):
        with torch.library._scoped_library("cache_test", "DEF") as library:
            library.define(schema)
            library.impl("fill", lambda x, out: (out.copy_(x), None)[1], "CPU")
            library.impl("fill", lambda x, out: None, "Meta")
            compiled, report = compile_toy(fills, backend="inductor", cache_dir=str(tmp_path))
            return compiled(torch.ones(2, WIDTH)).sum().item(), report.cache_hit

    assert run("fill(Tensor x, Tensor out) -> ()") == (0, False)
    assert run("fill(Tensor x, Tensor(a!) out) -> ()") == (2 * WIDTH, False)
    assert run("fill(Tensor x, Tensor(a!) out) -> ()") == (2 * WIDTH, True)


@pytest.mark.compiles
def test_editing_a_users_source_recompiles(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(layer, rewrite):
        (tmp_path / "users_layer.py").write_text(f"def forward(x, weight):\n    return x.sin() + {layer}\n")
        (tmp_path / "users_helper.py").write_text(f"FACTOR = {rewrite}\n")
        (tmp_path / "users_pass.py").write_text(
            textwrap.dedent("""
                from compilation.passes import Pattern, PatternPass
                from users_helper import FACTOR
                class Replace(PatternPass):
                    def patterns(self, context):
                        yield Pattern(lambda x: x.sin(), lambda x: x * FACTOR, [context.example(2, 2)])
            """)
        )
        for name in ("users_layer", "users_pass", "users_helper"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        options = {"cache_dir": str(tmp_path / "cache"), "custom_passes": ["users_pass:Replace"]}
        compiled, report = compile_toy(__import__("users_layer").forward, **options)
        return compiled(torch.ones(1, WIDTH))[0, 0].item(), report.cache_hit

    assert run(1, 10) == (11, False)
    assert run(1, 10) == (11, True)
    assert run(2, 10) == (12, False)
    assert run(2, 20) == (22, False)


def test_a_first_start_says_once_that_it_compiles(tmp_path, log):
    def start():
        cache = Shelf(tmp_path, mode=3).cache
        for kind in ("kernels", "program", "launcher"):
            cache.fetch(kind, {}, lambda folder: None, lambda folder: None)
        return cache.misses

    assert start()["program"] == "there is no entry yet"
    assert start() == {}
    (message,) = log.messages
    assert message.startswith("This first start compiles the model") and "Later starts will not" in message


def test_the_cache_in_a_temporary_directory_is_private(tmp_path):
    shelf = Shelf(temporary_root(tmp_path))
    shelf.fetch(size=1)
    shelf.fetch(size=1)
    assert shelf.builds == 1 and shelf.root.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["a link", "another user", "can write", "sticky bit"])
def test_a_temporary_cache_that_others_control_is_not_loaded(tmp_path, log, monkeypatch, fault):
    if fault == "another user":
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    planted = Shelf(tmp_path / "planted")
    planted.fetch(size=1)
    shelf = Shelf(temporary_root(tmp_path))
    if fault == "a link":
        shelf.root.symlink_to(planted.root)
    else:
        planted.root.rename(shelf.root)
    shelf.root.chmod(0o770 if fault == "can write" else 0o700)
    tmp_path.chmod(0o777 if fault == "sticky bit" else 0o1777)
    shelf.fetch(size=1)
    assert shelf.builds == 1 and fault in log.messages[-1]


@pytest.mark.compiles
def test_a_start_without_a_compiler_promises_nothing(shelf, log, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolchainError):
        Launcher(shelf.cache)
    with pytest.raises(ToolchainError):
        compile_toy(lambda x, weight: x + 1, backend="inductor", cache_dir=str(shelf.root))
    assert log.messages == []

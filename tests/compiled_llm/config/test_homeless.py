import os
import pwd
import subprocess
import sys

import pytest

from compiled_llm.config.environment import default_cache_dir
from tests.support.marks import slow


@pytest.fixture(autouse=True)
def unknown_user(monkeypatch, tmp_path):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME", "COMPILED_LLM_CACHE_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.parametrize("home", ["unset", "a file", "read-only"])
def test_without_a_writable_home_the_cache_is_in_the_temporary_directory(tmp_path, monkeypatch, home):
    if home != "unset":
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
    if home == "a file":
        (tmp_path / "home").touch()
    if home == "read-only":
        (tmp_path / "home").mkdir()
        monkeypatch.setattr(os, "access", lambda *_: False)  # root ignores permission bits
    assert default_cache_dir() == str(tmp_path / f"compiled-llm-{os.getuid()}")


def test_a_cache_in_a_read_only_home_is_still_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = default_cache_dir()
    assert folder in (str(tmp_path / each / "compiled-llm") for each in (".cache", "Library/Caches"))
    os.makedirs(folder)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert default_cache_dir() == folder


@pytest.mark.parametrize("level", [0, slow(2)])
def test_an_engine_starts_without_a_home_or_a_name(tiny_llama, pytestconfig, level):
    script = f"""
import pwd, sys
pwd.getpwuid = {{}}.__getitem__
from tests.support.engines import start
assert start(sys.argv[1], optimization_level={level}, skip_tokenizer_init=True).compile_report()"""
    nameless = {
        name: value
        for name, value in os.environ.items()
        if name not in ("USER", "LOGNAME", "TORCHINDUCTOR_CACHE_DIR")
    }
    subprocess.run(
        [sys.executable, "-c", script, tiny_llama], env=nameless, cwd=pytestconfig.rootpath, check=True
    )

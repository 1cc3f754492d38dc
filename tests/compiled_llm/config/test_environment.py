import os
import subprocess
import sys

import pytest


def test_an_unknown_variable_warns_or_fails_without_showing_its_value(resolve, monkeypatch, caplog):
    monkeypatch.setenv("COMPILED_LLM_CACHE_ROT", "hunter2")
    resolve()
    assert "COMPILED_LLM_CACHE_ROT; did you mean 'COMPILED_LLM_CACHE_ROOT'" in caplog.text
    with pytest.raises(ValueError, match="COMPILED_LLM_CACHE_ROT") as error:
        resolve(fail_on_environ_validation=True)
    assert "hunter2" not in caplog.text + str(error.value)


def test_cache_folder(resolve, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("COMPILED_LLM_CACHE_ROOT", str(tmp_path / "root"))
    assert resolve(cc={"cache_dir": "~/mine"}).compilation_config.cache_dir == str(tmp_path / "mine")
    assert resolve().compilation_config.cache_dir == str(tmp_path / "root")
    monkeypatch.delenv("COMPILED_LLM_CACHE_ROOT")
    assert resolve().compilation_config.cache_dir == str(tmp_path / "xdg/compiled-llm")


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("COMPILED_LLM_DISABLE_COMPILE_CACHE", "1", "enable_cache", False),
        ("COMPILED_LLM_DISABLE_COMPILE_CACHE", "0", "enable_cache", True),
        ("COMPILED_LLM_DEBUG_DUMP_PATH", "dumps", "debug_dump_path", "dumps"),
        ("TORCH_COMPILE_DISABLE", "1", "mode", 0),
    ],
)
def test_variables_override(resolve, monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    config = resolve(cc={"mode": 3, "debug_dump_path": "mine"}, fail_on_environ_validation=True)
    assert getattr(config.compilation_config, name) == value


@pytest.mark.parametrize("variable", ["COMPILED_LLM_DISABLE_COMPILE_CACHE", "COMPILED_LLM_LOGGING_LEVEL"])
def test_a_bad_value_names_the_variable(resolve, monkeypatch, variable):
    monkeypatch.setenv(variable, "loud")
    with pytest.raises(ValueError, match=f"{variable} must be .*; got 'loud'"):
        resolve()


@pytest.mark.parametrize(
    ("level", "setup", "shown"),
    [
        ("", "", ["ours-info", "ours-warning"]),
        ("warning", "", ["ours-warning"]),
        ("", "logging.basicConfig(format='%(message)s')", ["ours-info", "ours-warning"]),
    ],
)
def test_logging_shows_our_records_once(level, setup, shown):
    script = f"""
import logging
from compiled_llm.config.logs import configure_logging
configure_logging()
configure_logging()
{setup}
logging.getLogger("kv.pool").debug("ours-debug")
logging.getLogger("kv.pool").info("ours-info")
logging.getLogger("other").info("theirs-info")
logging.getLogger("compilation").warning("ours-warning")
"""
    env = os.environ | {"COMPILED_LLM_LOGGING_LEVEL": level}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True
    )
    assert [line.split()[-1] for line in result.stderr.splitlines()] == shown
    assert result.stdout == ""

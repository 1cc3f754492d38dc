"""Inductor does not quote the paths in its compiler's command line."""

import tempfile

import pytest
import torch
from torch._inductor import codecache

from compilation import inductor
from compilation.config import CompilationConfig
from compilation.errors import ToolchainError
from tests.support.toys import WIDTH, compile_toy


@pytest.mark.compiles
@pytest.mark.parametrize("folder", ["My Files", "Ann's", 'a"b', "a\\b", "a\tb"])
def test_an_environment_that_inductor_cannot_link_with_counts_as_a_missing_compiler(monkeypatch, folder):
    monkeypatch.setattr(torch, "__path__", [*torch.__path__, f"/{folder}/torch"])
    with pytest.raises(ToolchainError, match="a space, a quote or a backslash") as error:
        inductor.inductor_settings(CompilationConfig(), torch.device("cpu"))
    assert repr(f"/{folder}/torch") in str(error.value)


@pytest.mark.compiles
def test_the_headers_folder_counts_as_it_was_when_inductor_was_imported(monkeypatch):
    monkeypatch.setattr(codecache, "_HEADER_DIR", "/Ann's files/headers")
    settings = inductor.inductor_settings(CompilationConfig(), torch.device("cpu"))
    assert settings["cpp_cache_precompile_headers"] is False


@pytest.mark.slow
def test_inductor_compiles_with_a_space_and_a_quote_in_the_temporary_directory(tmp_path, monkeypatch):
    (awkward := tmp_path / "Ann's files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    monkeypatch.setattr(codecache, "_HEADER_DIR", str(awkward / "headers"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(awkward / "inductor"))
    monkeypatch.setattr(inductor, "temporary_root", lambda _: tmp_path / "plain")
    compiled, _ = compile_toy(
        lambda x, weight: x * 7 + 35, backend="inductor", cache_dir=str(awkward / "ours")
    )
    assert compiled(torch.ones(2, WIDTH)).unique().tolist() == [42]

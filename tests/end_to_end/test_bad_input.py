"""What users get wrong, against a real engine."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from compilation.errors import CompilerNotFoundError
from compiled_llm import CompiledLLM, SamplingParams
from compiled_llm.cli.main import main
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import metric, runner_of, start


@pytest.fixture
def copy(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def truncate(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size // 2)


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if k != "model.norm.weight"}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, r"model\.safetensors is truncated or damaged"),
        (drop_a_tensor, r"lack the tensor model\.norm\.weight"),
        (lambda folder: (folder / "model.safetensors").unlink(), r"has no model\.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), r"has no config\.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "as JSON"),
        (lambda folder: edit_config(folder, architectures=["Mamba"]), "Mamba.*neither built in nor"),
        (lambda folder: edit_config(folder, intermediate_size=64), r"has the shape \[106, 72\]"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_damaged_model_gets_one_clear_error(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        CompiledLLM(str(copy), optimization_level=0)


def test_a_missing_shard_is_named(tmp_path):
    save_tiny(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        CompiledLLM(str(tmp_path), optimization_level=0)


@pytest.mark.compiles
def test_dummy_weights_need_only_a_config(copy):
    (copy / "model.safetensors").unlink()
    with start(str(copy), load_format="dummy") as llm:
        (result,) = oracle.generate(llm, [[1, 2, 3]])
    assert result.logprobs.isfinite().all() and result.logprobs.std() > 0.1


@pytest.mark.compiles
def test_the_engine_works_and_leaks_nothing_after_refusals_and_an_interrupt(tiny_llama, monkeypatch):
    good = {"prompt_token_ids": [1, 2, 3]}
    with start(tiny_llama, num_gpu_blocks_override=4) as llm:
        for ids, message in [
            ([], "empty"),
            ([1] * 400, "max_model_len"),
            ([301], "vocab"),
            ([1] * 70, "cache"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.generate([good, {"prompt_token_ids": ids}], SamplingParams(max_tokens=2), use_tqdm=False)

        def interrupted(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runner_of(llm).head, "run", interrupted)
            oracle.generate(llm, oracle.random_prompts([40]))
        assert metric(llm, "kv_cache_usage_perc") == 0
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, oracle.random_prompts([58])))


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("COMPILED_LLM_CACHE_ROOT", str(tmp_path / "empty"))


def generate(model, *flags):
    return main(
        ["generate", model, "--prompt", "hi", "--device", "cpu", "--json", "--max-tokens", "2", *flags]
    )


@pytest.mark.compiles
def test_without_a_compiler_the_default_level_warns_and_runs_eagerly(tiny_llama, no_compiler, capsys, caplog):
    assert generate(tiny_llama) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["token_ids"]
    assert "Running eagerly" in caplog.text and "apt install g++" in caplog.text


@pytest.mark.compiles
def test_without_a_compiler_an_explicit_level_fails_with_the_remedy(tiny_llama, no_compiler, capsys):
    assert generate(tiny_llama, "-O2") == 2
    assert "apt install g++" in capsys.readouterr().err
    with pytest.raises(CompilerNotFoundError):
        start(tiny_llama, optimization_level=1)
    with start(tiny_llama, optimization_level=0) as llm:
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, [[1, 2]]))

import re

import pytest

from compiled_llm.cli import check
from compiled_llm.cli.main import main
from tests.support import zoo
from tests.support.checkpoints import edited_copy
from tests.support.engines import runner_of, start

UP = "model.layers.1.mlp.up_proj.weight"


def checked(capsys, *arguments):
    status = main(["check", *arguments, "--device", "cpu"])
    return status, dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_sizes_are_those_that_an_engine_then_takes(tiny_llama, capsys, monkeypatch, quantization):
    monkeypatch.setattr(check, "_size", str)
    flags = ["--quantization", quantization] if quantization else []
    status, rows = checked(capsys, tiny_llama, "-O0", "--dtype", "float32", *flags)
    with start(
        tiny_llama, optimization_level=0, num_gpu_blocks_override=24, quantization=quantization
    ) as llm:
        model, caches = runner_of(llm).model, runner_of(llm).caches
        weights = sum({x.data_ptr(): x.nbytes for x in (*model.parameters(), *model.buffers())}.values())
        assert (status, rows["runs"], rows["weights"]) == (0, "yes: LlamaForCausalLM, built in", str(weights))
        assert rows["cache"].startswith(
            f"{sum(each.nbytes for each in caches)} in float32 for each sequence of 384"
        )
    assert "-O0" in rows["slow"]


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (lambda tensors: {name: x for name, x in tensors.items() if name != UP}, f"lack the tensor {UP}"),
        (lambda tensors: tensors | {UP: tensors[UP][1:]}, f"{UP} has the shape [105, 72]"),
    ],
)
def test_a_tensor_that_does_not_fit(tiny_llama, tmp_path, capsys, tensors, reason):
    status, rows = checked(capsys, edited_copy(tiny_llama, tmp_path, tensors=tensors))
    assert status == 1 and rows["runs"].startswith("no: ") and reason in rows["runs"]


def test_weights_that_are_larger_than_the_memory(tiny_llama, capsys):
    sizes = '{"intermediate_size": 100000000000}'
    status, rows = checked(capsys, tiny_llama, "--load-format", "dummy", "--hf-overrides", sizes)
    assert status == 1 and rows["runs"].endswith("its weights do not fit")


def test_a_refusal_names_the_line(tmp_path, capsys):
    status, rows = checked(capsys, zoo.save(tmp_path, "roberta"))
    assert status == 1 and re.search(r"cumsum works along the tokens.*modeling_roberta.py:\d+", rows["runs"])

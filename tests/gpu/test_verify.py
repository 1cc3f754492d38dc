"""`verify` on a real GPU."""

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.engines import start
from tests.support.planted_faults import break_bucket

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "attention_backend": "triton", "num_gpu_blocks_override": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpu-verify"), head_dim=64)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_right_engine_passes(model, dtype):
    with start(model, **GPU, dtype=dtype) as llm:
        report = llm.verify()
    assert report, str(report)


def test_a_fault_in_one_bucket_is_named_in_16_bits(model, monkeypatch):
    break_bucket(monkeypatch, ("full_decode", 4))
    with start(model, **GPU, dtype="bfloat16") as llm:
        report = llm.verify()
    assert {(step.kind, step.tokens) for step in report.failures} == {("decode", 3), ("decode", 4)}
    assert (report.culprit.name, report.culprit.others) == ("of full_decode 4", ())

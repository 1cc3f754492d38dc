"""`verify` passes on every architecture."""

import pytest

from tests.support.marks import slow
from tests.support.variants import VARIANTS, start


@pytest.mark.compiles
@pytest.mark.parametrize("variant", [name if name == "qwen3_moe" else slow(name) for name in VARIANTS])
def test_compiled(checkpoint, variant):
    with start(checkpoint(variant), level=2) as llm:
        report = llm.verify()
    assert report, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_with_a_16_bit_cache(checkpoint, variant, dtype):
    with start(checkpoint(variant), level=2, dtype=dtype, compilation_config={"mode": 0}) as llm:
        report = llm.verify()
    assert report, str(report)

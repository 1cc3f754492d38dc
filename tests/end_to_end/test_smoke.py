"""All that depends on torch's version. `make smoke` runs it on the oldest and newest."""

import pytest

from tests.support import oracle, zoo
from tests.support.engines import FUSIONS, MIXED, replayed, runner_of, start


@pytest.mark.compiles
@pytest.mark.parametrize("level", [1, 2])
def test_compile_store_reload_and_replay(tiny_llama, level):
    start(tiny_llama, MIXED, optimization_level=level).close()
    with start(tiny_llama, MIXED, optimization_level=level) as llm:
        for lengths in ([1], [2, 3], [50, 7, 1]):
            oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, oracle.random_prompts(lengths)))
        report = llm.compile_report()
        assert report.cache_hit and report.compilations == 0 and not report.unrecorded_ops and replayed(llm)
        codes = [variant.code for piece in runner_of(llm).program.code for variant in piece]
        assert codes[0].kernels and bool(codes[-1].kernels) == (level == 1)
        assert not any("torch._inductor" in code.source for code in codes), "a warm start would import it"
        assert [report.pass_matches.get(name) for name in FUSIONS] == (
            [6, 3, 3] if level == 2 else [None] * 3
        )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "mpt"])
def test_import_and_compile(tmp_path, model_type):
    model = zoo.save(tmp_path, model_type, num_hidden_layers=2)
    with zoo.start(model, level=2) as llm:
        oracle.assert_float32_promise(model, zoo.generate(llm))
        assert not llm.compile_report().unrecorded_ops

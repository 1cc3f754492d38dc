"""Traces of real engines, read back from their files."""

import asyncio
import gzip
import json
from collections import Counter

import pytest

from compiled_llm import AsyncLLM, EngineArgs, EngineDeadError, SamplingParams
from compiled_llm.cli.main import main
from compiled_llm.engine import engine
from tests.support.engines import SMALL, start

PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
EAGER = {**SMALL, "optimization_level": 0}


def to_folder(folder):
    return {"profiler": "torch", "torch_profiler_dir": str(folder)}


def labels(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "user_annotation")


@pytest.mark.compiles
@pytest.mark.parametrize(("prompt", "graphs"), [("abc", {"piecewise graph 4": 1}), ("a" * 12, {})])
def test_each_part_of_a_step_is_labelled(tiny_llama, tmp_path, prompt, graphs):
    with start(tiny_llama, profiler_config=to_folder(tmp_path / "new")) as llm:
        before = llm.generate(prompt, PARAMS, use_tqdm=False)
        llm.start_profile()
        during = llm.generate(prompt, PARAMS, use_tqdm=False)
        path = llm.stop_profile()
    assert during[0].outputs == before[0].outputs
    assert list((tmp_path / "new").iterdir()) == [path]
    each_step = dict.fromkeys(["schedule", "forward", "inputs", "sample", "update", "detokenize"], 3)
    prefill = {"piece_0": 1, "piece_1": 3, "piece_2": 2, "piece_3": 1, "logits": 1, **graphs}
    assert labels(path) == each_step | prefill | {"full_decode graph 1": 2}


def test_the_async_engine_records_its_own_thread(tiny_llama, tmp_path):
    async def profile(llm):
        with pytest.raises(ValueError, match="start_profile"):
            await llm.stop_profile()
        await llm.start_profile()
        async for _ in llm.generate("abc", PARAMS):
            pass
        return await llm.stop_profile()

    with AsyncLLM(EngineArgs(tiny_llama, **EAGER, profiler_config=to_folder(tmp_path))) as llm:
        assert labels(asyncio.run(profile(llm)))["forward"] == 3
    with pytest.raises(EngineDeadError):
        asyncio.run(llm.start_profile())


def test_a_command_is_profiled_until_it_ends(tiny_llama, tmp_path):
    flags = ["--profiler-config", json.dumps(to_folder(tmp_path) | {"profile_from_start": True})]
    assert main(["generate", tiny_llama, "-O0", "--prompt", "abc", "--max-tokens", "1", *flags]) == 0
    (path,) = tmp_path.iterdir()
    assert labels(path)["forward"] == 1


def test_mistakes_are_named(tiny_llama, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="needs both keys"):
        start(tiny_llama, **EAGER, profiler_config={"profiler": "torch"})
    with start(tiny_llama, **EAGER) as llm, pytest.raises(ValueError, match="profiler_config="):
        llm.start_profile()
    with start(tiny_llama, **EAGER, profiler_config=to_folder(tmp_path)) as llm:
        llm.start_profile()
        with pytest.raises(ValueError, match="already"):
            llm.start_profile()
    warnings = []
    monkeypatch.setattr(engine.logger, "warning", warnings.append)
    (a_file,) = tmp_path.iterdir()
    with (
        start(tiny_llama, **EAGER, profiler_config=to_folder(a_file)) as llm,
        pytest.raises(ValueError, match="cannot write"),
    ):
        llm.start_profile()
    assert len(warnings) == 1 and "No profile was written" in warnings[0]

"""Each family against Transformers, and images together with the engine's other features."""

import itertools

import pytest

from compiled_llm.engine.scheduler import Scheduler
from model_executor.transfer.commands import BeginTransfers, GetFingerprint
from tests.support.engines import metric, start
from tests.support.marks import slow
from tests.support.vision import asking, assert_as_transformers, chat, picture

CONVERSATIONS = [
    asking(picture(1), "What is this?"),
    asking("No picture at all."),
    asking(picture(3, (30, 30))),
    asking("Compare", picture(2, (40, 70)), "with", picture(1), "briefly."),
]
# Steps and blocks end inside images.
CRAMPED = {"max_num_batched_tokens": 29, "max_num_seqs": 4, "block_size": 4, "max_model_len": 200}


@pytest.fixture
def preempting(monkeypatch):
    """Every fourth step begins by preempting a sequence, in its prompt or after it."""
    schedule, steps = Scheduler.schedule, itertools.count(1)

    def preempt_and_schedule(self):
        if (step := next(steps)) % 4 == 2 and step < 30 and self._running:
            self._preempt(self._running[step // 4 % len(self._running)])
        return schedule(self)

    monkeypatch.setattr(Scheduler, "schedule", preempt_and_schedule)


@pytest.mark.parametrize(
    "family", ["idefics3", "gemma3", "llava", "qwen3_vl", *map(slow, ["smolvlm", "llava_siglip", "qwen3_5"])]
)
def test_a_family_matches_transformers_chunked_and_preempted(vision_model, family, preempting):
    model = vision_model(family)
    with start(model, optimization_level=0, **CRAMPED) as llm:
        results = chat(llm, CONVERSATIONS, max_tokens=12)
        assert metric(llm, "num_preemptions") > 3
    assert_as_transformers(model, CONVERSATIONS, results)


@pytest.mark.compiles
@pytest.mark.parametrize("family", ["gemma3", *map(slow, ["idefics3", "llava", "qwen3_vl", "qwen3_5"])])
def test_a_compiled_family_matches_transformers(vision_model, family):
    model = vision_model(family)
    with start(model) as llm:
        results = chat(llm, CONVERSATIONS)
        report = llm.compile_report()
    assert_as_transformers(model, CONVERSATIONS, results)
    assert report.tower_pass_matches["fuse_norm_matmul"] and report.tower_pass_matches["fuse_residual_matmul"]
    assert not report.unrecorded_ops


@pytest.mark.parametrize("family", ["gemma3", slow("qwen3_vl")])
def test_blocks_in_a_folder_are_found_only_with_the_same_image(vision_model, family, tmp_path):
    model, cached = vision_model(family), []
    for seed in (1, 2, 1):
        conversations = [asking(picture(seed), "What is this, and where was it taken?")]
        with start(model, optimization_level=0, kv_offloading_dir=tmp_path, **CRAMPED) as llm:
            results = chat(llm, conversations)
            cached.append(metric(llm, "external_prefix_cache_hits"))
            fingerprint = llm.control(GetFingerprint())
            llm.reload_weights()
            assert llm.control(BeginTransfers()) == fingerprint
        assert_as_transformers(model, conversations, results)
    assert cached[0] == 0 and cached[1] + 37 < cached[2]

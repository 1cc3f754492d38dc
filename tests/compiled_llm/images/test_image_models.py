"""Each family against Transformers."""

import copy
import io
import itertools
import json
import shutil

import numpy as np
import pytest
import tokenizers
from PIL import Image
from tokenizers.processors import TemplateProcessing

from compiled_llm.bench.images import _drawn
from compiled_llm.cli.main import main
from compiled_llm.engine.scheduler import Scheduler
from model_executor.checkpoint import Checkpoint
from model_executor.config import ModelConfig
from model_executor.formats.int16 import Int16Matrix
from model_executor.kernels.cpu import processor
from model_executor.models.vision.detection import find_vision
from model_executor.transfer.commands import BeginTransfers, GetFingerprint
from tests.support.engines import metric, start
from tests.support.marks import slow
from tests.support.oracle import KL_TOLERANCE, mean_kl
from tests.support.vision import (
    asking,
    assert_as_transformers,
    chat,
    expected_logprobs,
    picture,
    transformers_pair,
)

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
    "family",
    [
        "idefics3",
        "gemma3",
        "llava",
        "qwen3_vl",
        *map(slow, ["smolvlm", "llava_siglip", "qwen3_5", "qwen3_vl_moe", "qwen3_5_moe"]),
    ],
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


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_tokens():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    conversations = [asking(picture(seed, (640, 480)), "Describe this picture.") for seed in (1, 2)]
    with start(model, max_num_batched_tokens=256, max_model_len=1024) as llm:
        for conversation, edge in zip(conversations, (512, 1024), strict=True):
            options = {"size": {"longest_edge": edge}}
            results = chat(llm, [conversation], max_tokens=24, mm_processor_kwargs=options)
            assert_as_transformers(model, [conversation], results, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_family_matches_on_the_triton_kernels(vision_model, family):
    pytest.importorskip("triton")
    kernels = {"kernel_backend": "triton", "attention_backend": "triton"}
    with start(model := vision_model(family), optimization_level=0, **kernels) as llm:
        assert_as_transformers(model, CONVERSATIONS[:1], chat(llm, CONVERSATIONS[:1], max_tokens=2))


@pytest.mark.slow
def test_the_default_type_keeps_its_promise_with_a_tower_in_int16(vision_model):
    kernels = {"kernel_backend": "cpu", "attention_backend": "cpu"}
    with start(model := vision_model("llava"), optimization_level=0, dtype="auto", **kernels) as llm:
        results, matrix = chat(llm, CONVERSATIONS), llm.engine.runner.model.image_encoder.patches.matrix
    assert isinstance(matrix, Int16Matrix) == (
        processor.gains_from_int16() and not processor.has_bfloat_tiles()
    )
    expected = list(expected_logprobs(model, CONVERSATIONS, results))
    assert mean_kl(expected, [logprobs for _, logprobs in results]) < KL_TOLERANCE


@pytest.mark.slow
def test_the_benchmark_gives_both_engines_the_same_pictures(vision_model, capsys):
    flags = ["-O0", "--dtype", "float32", "--rounds", "2", "--width", "50", "--json"]
    main(["bench", "images", vision_model("llava"), *flags])
    result = json.loads(capsys.readouterr().out)
    assert result["rounds with the same first token"] == 2 and len(result["rows"]) == 3
    assert result["tiles encoded in a round"] == 1


def test_no_two_tiles_of_the_benchmarks_pictures_are_alike():
    pictures = [np.array(Image.open(io.BytesIO(_drawn(seed, 256, 192)))) for seed in range(6)]
    tiles = [each[y : y + 32, x : x + 32] for each in pictures for y in (0, 80, 160) for x in (0, 112, 224)]
    assert len({tile.tobytes() for tile in tiles}) == len(tiles)


@pytest.mark.parametrize("writes_bos", [False, True])
def test_a_chat_has_one_bos_token_as_from_transformers_processor(vision_model, tmp_path, writes_bos):
    """The template of LLaVA 1.5 leaves it to the tokenizer."""
    model = shutil.copytree(vision_model("llava"), tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save(str(model / "tokenizer.json"))
    if not writes_bos:
        (model / "chat_template.json").write_text(
            (model / "chat_template.json").read_text().replace("<s>", "")
        )
    with start(str(model), optimization_level=0) as llm:
        for conversation in CONVERSATIONS[:2]:
            (expected,) = transformers_pair(str(model))[0].apply_chat_template(
                [conversation], add_generation_prompt=True, tokenize=True, return_dict=True
            )["input_ids"]
            assert expected[0] == 256 != expected[1]
            assert llm.render_chat(conversation)[0]["prompt_token_ids"] == list(expected)


@pytest.mark.slow
def test_gemma_matches_through_the_importer_too(vision_model, preempting):
    with start(
        model := vision_model("gemma3"), optimization_level=0, model_impl="transformers", **CRAMPED
    ) as llm:
        assert_as_transformers(model, CONVERSATIONS, chat(llm, CONVERSATIONS))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        slow("idefics3", {"do_image_splitting": False}),
        slow("qwen3_vl", {"size": {"shortest_edge": 36, "longest_edge": 500}}),
    ],
)
def test_the_processor_takes_settings_from_the_engine_or_the_request(vision_model, family, options):
    model, conversations = vision_model(family), CONVERSATIONS[:1]
    with start(model, optimization_level=0) as llm:
        usual, asked = chat(llm, conversations), chat(llm, conversations, mm_processor_kwargs=options)
    with start(model, optimization_level=0, mm_processor_kwargs=options) as llm:
        for results in (asked, chat(llm, conversations)):
            assert results[0][0].prompt_token_ids != usual[0][0].prompt_token_ids
            assert_as_transformers(model, conversations, results, **options)


@pytest.mark.parametrize("kind", ["gemma3", "idefics3", "llava", "qwen3_5", "qwen3_vl", "smolvlm"])
def test_what_a_config_leaves_out_is_as_in_transformers(tmp_path, kind):
    """Published configs list only what differs from the defaults."""
    from transformers import AutoConfig

    def vision_of(values):
        named = values | {"model_type": kind, "architectures": ["XForConditionalGeneration"]}
        (tmp_path / "config.json").write_text(json.dumps(named))
        return find_vision(Checkpoint(str(tmp_path)), ModelConfig(str(tmp_path)), is_dummy=True)

    given = (
        {"vision_config": {"image_size": 1024}} if kind in ("gemma3", "idefics3", "llava", "smolvlm") else {}
    )
    assert vision_of(given) == vision_of(AutoConfig.for_model(kind, **copy.deepcopy(given)).to_dict())

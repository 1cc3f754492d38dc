"""Images together with the engine's other features."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_llm import SamplingParams
from compiled_llm.cli.main import main
from compiled_llm.speculation.plan import Plan
from model_executor.models.vision.spec import PATCHES_AT_ONCE
from tests.support import oracle
from tests.support.adapters import LORA, save_adapter
from tests.support.checkpoints import edited_copy
from tests.support.compressed_checkpoints import compress, group, in_fp32
from tests.support.engines import metric, start
from tests.support.marks import slow
from tests.support.servers import ROOT
from tests.support.vision import (
    IMAGE_TOKEN,
    asking,
    assert_as_transformers,
    chat,
    file_of,
    picture,
    save_vision,
    transformers_pair,
)

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
ONE, OTHER = (asking("Look at this:", picture(seed), "What does it show?") for seed in (1, 2))


def eager(model, **options):
    return start(model, **{"optimization_level": 0, "block_size": 4} | options)


def scores(outputs):
    return [pytest.approx(each.outputs[0].cumulative_logprob, abs=1e-4) for each in outputs]


def tiles(llm):
    return llm.compile_report().encoded_tiles


@pytest.fixture(scope="module")
def gemma(vision_model):
    return vision_model("gemma3")


def test_two_pictures_under_one_prompt_share_only_the_text_before_them(gemma):
    with eager(gemma) as llm:
        first, second, again = (chat(llm, [each])[0] for each in (ONE, OTHER, ONE))
        assert tiles(llm) == 2
    token_ids = first[0].prompt_token_ids
    assert token_ids == second[0].prompt_token_ids
    assert second[0].num_cached_tokens == token_ids.index(IMAGE_TOKEN) // 4 * 4
    assert again[0].num_cached_tokens == (len(token_ids) - 1) // 4 * 4
    assert_as_transformers(gemma, [ONE, OTHER, ONE], [first, second, again])


def test_a_picture_is_encoded_once_wherever_it_stands_but_not_across_salts(gemma):
    def encoded_by(llm, text, image, **more):
        before, prompt = (
            tiles(llm),
            {"prompt": f"{text}<start_of_image>", "multi_modal_data": {"image": image}},
        )
        llm.generate(prompt | more, GREEDY, use_tqdm=False)
        return tiles(llm) - before

    image = picture(1)
    # It has room for one picture's 25 rows of 72 floats.
    with eager(gemma, mm_encoder_cache_gb=8000 / 2**30) as llm:
        forms = [image, file_of(image), np.array(image), torch.tensor(np.array(image)).permute(2, 0, 1)]
        assert [encoded_by(llm, str(index), each) for index, each in enumerate(forms)] == [1, 0, 0, 0]
        assert encoded_by(llm, "salted", image, cache_salt="other") == 1
        assert encoded_by(llm, "evicted", image) == 1


def test_a_chunked_picture_is_encoded_once_without_any_cache(vision_model):
    options = {"mm_encoder_cache_gb": 0, "mm_processor_cache_gb": 0, "max_num_batched_tokens": 16}
    with eager(model := vision_model("llava"), **options) as llm:
        assert_as_transformers(model, [ONE], chat(llm, [ONE]))
        assert tiles(llm) == 1


def test_a_prompt_may_be_text_or_ids_with_or_without_the_tokens_of_its_images(gemma):
    with eager(gemma) as llm:
        (rendered,), data = llm.render_chat(ONE), {"multi_modal_data": {"image": picture(1)}}
        short = llm.get_tokenizer().encode(rendered["prompt"])
        forms = [
            {"prompt": rendered["prompt"]},
            *({"prompt_token_ids": x} for x in (short, rendered["prompt_token_ids"])),
        ]
        outputs = llm.generate([rendered, *(each | data for each in forms)], GREEDY, use_tqdm=False)
    assert [each.outputs[0].cumulative_logprob for each in outputs] == scores(outputs[:1]) * 4


def test_prompt_logprobs_and_several_outputs_see_the_picture(gemma):
    params = SamplingParams(n=2, temperature=1e-3, max_tokens=3, prompt_logprobs=0, seed=0)
    with eager(gemma, max_num_batched_tokens=30) as llm:
        (output,), (greedy,) = (llm.chat(ONE, each, use_tqdm=False) for each in (params, GREEDY))
    assert [each.token_ids for each in output.outputs] == [greedy.outputs[0].token_ids[:3]] * 2
    processor, model = transformers_pair(gemma)
    inputs = processor(text=[output.prompt], images=[picture(1)], return_tensors="pt")
    expected = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"].T[1:])[:, 0]
    actual = [
        table[each].logprob
        for table, each in zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    ]
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=oracle.LOGPROB_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl", {"async_scheduling": True}),
        slow("gemma3", {"async_scheduling": True}),
        slow("qwen3_vl", {"tensor_parallel_size": 2}),
        slow("qwen3_vl", {"pipeline_parallel_size": 2, "pipeline_layer_partition": [1, 2]}),
        slow("gemma3", {"pipeline_parallel_size": 2}),
    ],
)
def test_the_way_that_steps_run_changes_nothing(vision_model, family, options):
    conversations = [ONE, asking("Text alone."), OTHER]
    with eager(vision_model(family)) as llm:
        expected = llm.chat(conversations, GREEDY, use_tqdm=False)
    with eager(vision_model(family), max_num_batched_tokens=30, **options) as llm:
        actual = llm.chat(conversations, GREEDY, use_tqdm=False)
    assert [each.outputs[0].cumulative_logprob for each in actual] == scores(expected)


def test_drafted_tokens_keep_the_positions_that_follow_a_picture(vision_model, monkeypatch):
    monkeypatch.setattr(Plan, "pays", lambda self, *_: self.room > 0)
    model = vision_model("qwen3_vl")
    # With so few tokens to choose from, many drafts are right.
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=0, allowed_token_ids=[70, 71])
    with eager(model) as llm:
        expected = llm.chat(ONE, params, use_tqdm=False)
    with eager(model, speculative_config={"method": "ngram", "prompt_lookup_min": 1}) as llm:
        (actual,) = llm.chat(ONE, params, use_tqdm=False)
        assert metric(llm, "num_accepted_tokens")
    assert [actual.outputs[0].cumulative_logprob] == scores(expected)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_measuring_the_towers_memory_changes_no_result(vision_model, family):
    with eager(model := vision_model(family), max_model_len=120) as llm:
        llm.engine.runner.images.encoder.encode_largest()
        assert_as_transformers(model, [ONE], chat(llm, [ONE]))


def test_check_counts_the_tower(gemma, capsys):
    lines = []
    for flags in ([], ["--language-model-only"]):
        assert main(["check", gemma, "--device", "cpu", *flags]) == 0
        lines.append(dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines()))
    assert lines[0]["images"] == "yes" and "images" not in lines[1]
    assert lines[0]["weights"] != lines[1]["weights"]


def test_a_reply_goes_on_between_the_tiles_of_other_prompts(gemma, monkeypatch):
    monkeypatch.setitem(PATCHES_AT_ONCE, "cpu", 100)
    conversations = [asking(picture(1), picture(2), picture(3)), asking(picture(4), "Another.")]
    with eager(gemma, max_num_batched_tokens=300) as llm:
        reply, counts = llm.stream("Text alone.", SamplingParams(max_tokens=20, ignore_eos=True)), [0]
        next(reply)
        step = llm.engine.step
        monkeypatch.setattr(llm.engine, "step", lambda: (step(), counts.append(tiles(llm))))
        results = chat(llm, conversations)
        assert counts[:5] == [0, 1, 2, 3, 4]
        reply.close()
    assert_as_transformers(gemma, conversations, results)


def test_a_window_that_cannot_hold_a_picture_is_refused_and_the_least_that_can_finishes(gemma):
    conversation = asking("A text that is longer than the window is. " * 2, picture(1))
    for blocks in range(14, 70):
        with eager(gemma, num_gpu_blocks_override=blocks, max_model_len=200) as llm:
            try:
                results = chat(llm, [conversation, ONE])
                break
            except ValueError as error:
                refusal = str(error)
    assert "no room for an image" in refusal
    assert_as_transformers(gemma, [conversation, ONE], results)


def test_new_weights_reach_the_tower_and_empty_its_cache(gemma, tmp_path):
    other = save_vision(tmp_path, "gemma3", seed=1)
    (tmp_path / "trained").mkdir()
    transformers_pair(other)[1].save_pretrained(tmp_path / "trained")  # as a trainer does, with no processor
    with eager(gemma) as llm:
        chat(llm, [ONE])
        llm.update_weights(transformers_pair(other)[1].named_parameters())
        assert_as_transformers(other, [ONE], chat(llm, [ONE]))
        llm.reload_weights()
        llm.sleep(2)
        llm.wake_up()
        assert_as_transformers(gemma, [ONE], chat(llm, [ONE]))
        llm.reload_weights(tmp_path / "trained")
        assert_as_transformers(other, [ONE], chat(llm, [ONE]))


def test_an_adapter_sees_pictures_unless_it_changes_the_tower(gemma, tmp_path):
    from peft import PeftModel

    adapter = save_adapter(gemma, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    with eager(gemma, **LORA) as llm:
        llm.chat(asking("Text alone."), GREEDY, lora_request=adapter, use_tqdm=False)
        with pytest.raises(ValueError, match="changes the vision tower"):
            llm.chat(ONE, GREEDY, lora_request=adapter)
        tensors = load_file(file := Path(adapter.path, "adapter_model.safetensors"))
        save_file({k: x * ("vision" not in k or "lora_A" in k) for k, x in tensors.items()}, file)
        results = chat(llm, [ONE], lora_request=adapter)
    PeftModel.from_pretrained(transformers_pair(gemma)[1], adapter.path)
    try:
        assert_as_transformers(gemma, [ONE], results)
    finally:
        transformers_pair.cache_clear()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limit_mm_per_prompt": {"image": 0, "video": 0}}, "switched them off"),
        ({"language_model_only": True}, "switched them off"),
        ({"hf_overrides": {"vision_config": {"hidden_act": "mish"}}}, "mish"),
    ],
)
def test_without_images_no_tower_is_loaded_and_text_is_the_same(gemma, options, reason):
    with eager(gemma, **options) as llm:
        assert llm.engine.runner.model.image_encoder is None
        oracle.assert_float32_promise(gemma, oracle.generate(llm, oracle.random_prompts([30], 256)))
        with pytest.raises(ValueError, match=f"takes no images: .*{reason}"):
            llm.chat(ONE)


@pytest.mark.slow
def test_a_quantized_checkpoint_takes_images_unless_its_tower_is_quantized_too(gemma, tmp_path):
    def compressed(name, *ignored):
        model, folder = in_fp32(gemma), shutil.copytree(gemma, tmp_path / name)
        groups = {"all": group(num_bits=8, strategy="channel")}
        compressor = compress(model, groups, ("lm_head", *ignored))
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return str(folder)

    def rows_of_the_picture(model):
        with eager(model) as llm:
            chat(llm, [ONE])
            return list(llm.engine.runner.images.encoder._cache.values())

    # The pattern has Transformers' name for the tower, and the checkpoint has another.
    actual = rows_of_the_picture(compressed("text", "re:model.vision_tower.*"))
    torch.testing.assert_close(actual, rows_of_the_picture(gemma))
    with eager(compressed("all")) as llm, pytest.raises(ValueError, match="tower is stored quantized"):
        llm.chat(ONE)


def test_random_weights_take_images(gemma):
    with eager(gemma, load_format="dummy") as llm:
        (_, one), (_, other) = chat(llm, [ONE, OTHER])
    assert one.isfinite().all() and not torch.allclose(one[0], other[0], atol=1e-4)


def test_a_checkpoint_without_its_tower_serves_text(gemma, tmp_path):
    model = edited_copy(
        gemma, tmp_path, tensors=lambda all: {k: x for k, x in all.items() if "vision" not in k}
    )
    with eager(model) as llm, pytest.raises(ValueError, match="takes no images: its weights have no tensor"):
        llm.chat(ONE)
    with pytest.raises(ValueError, match="allows images, but"):
        eager(model, limit_mm_per_prompt={"image": 1})


@pytest.mark.compiles
def test_a_warm_start_compiles_no_tower_and_imports_nothing_for_images(gemma):
    with start(gemma) as llm:
        chat(llm, [ONE])
        assert llm.verify().passed
    script = f"""
import json, sys
from tests.support.engines import start
llm = start({gemma!r})
llm.generate("Text alone.", use_tqdm=False)
heavy = sorted({{"torch._dynamo", "torch._inductor", "transformers", "PIL"}} & sys.modules.keys())
print(json.dumps([llm.compile_report().compilations, llm.compile_report().cache_hit, heavy]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) == [0, True, []]

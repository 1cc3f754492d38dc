"""Requests with different adapters, or none, share a batch and each match PEFT."""

import asyncio
import functools
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_llm import AsyncLLM, EngineArgs, RequestError, SamplingParams
from compiled_llm.requests.lora_request import LoRARequest
from model_executor.loader import build
from model_executor.lora import slots
from model_executor.lora.slots import AdapterSlots
from tests.support import engines, oracle
from tests.support.adapters import LORA, assert_promise, generate, save_adapter, save_each_kind
from tests.support.checkpoints import save_tiny
from tests.support.engines import replayed, runner_of
from tests.support.marks import slow
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.compiles

# The longest is cut into chunks, so steps mix prompts with decoding.
PROMPTS = oracle.random_prompts([3, 120, 1, 17, 9, 33])
start = functools.partial(engines.start, max_logprobs=-1, **LORA)
eager = functools.partial(start, optimization_level=0)


@pytest.fixture(scope="module")
def loras(tiny_llama, tmp_path_factory):
    return save_each_kind(tiny_llama, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def mix(loras):
    return [loras[0], loras[1], None, loras[2], loras[0], None]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with start(tiny_llama) as engine:
        yield engine


def test_slots_are_added_only_once_the_loader_has_walked_the_layers(tiny_llama, monkeypatch):
    load, add_slots, added, order = build._write_weights, slots.add_slots, threading.Event(), []

    def load_late(*arguments):
        added.wait(1)
        load(*arguments)
        order.append("weights")

    def add(*arguments):
        order.append("slots")
        added.set()
        return add_slots(*arguments)

    monkeypatch.setattr(build, "_write_weights", load_late)
    monkeypatch.setattr(slots, "add_slots", add)
    with eager(tiny_llama):
        assert order == ["weights", "slots"]


def test_mixed_batch_keeps_the_promise_in_one_graph(tiny_llama, llm, mix, caplog):
    compilations = llm.compile_report().compilations
    assert_promise(tiny_llama, generate(llm, PROMPTS, mix), mix)
    report = llm.compile_report()
    assert ("full_decode", 8) in replayed(llm)
    assert (report.compilations, report.unrecorded_ops, report.distinct_pieces) == (compilations, [], 3)


def test_adapters_go_into_the_matmuls_and_hinder_no_other_fusion(llm):
    matches = llm.compile_report().pass_matches
    assert [matches[name] for name in ("fuse_lora_matmul", *engines.MATMUL_FUSIONS)] == [12, 6, 6]
    code = "".join(variant.code.source for piece in runner_of(llm).program.code for variant in piece)
    assert "add_lora" not in code and "gated_activation" not in code


@pytest.mark.parametrize("quantization", ["int4", *(slow(x) for x in (None, "int8"))])
def test_fusing_adapters_changes_no_bit(tiny_llama, mix, quantization):
    results = []
    for fused in (True, False):
        compilation = {"backend": "eager", "pass_config": {"fuse_lora_matmul": fused}}
        with start(tiny_llama, compilation, quantization=quantization) as llm:
            assert llm.compile_report().pass_matches.get("fuse_lora_matmul", 0) == 12 * fused
            results.append(torch.cat([result.logprobs for result in generate(llm, PROMPTS, mix)]))
    assert torch.equal(*results)


def test_each_adapter_changes_the_output(llm, loras):
    results = generate(llm, [PROMPTS[0]] * 4, [None, *loras], 1)
    distances = torch.cdist(*[torch.cat([result.logprobs for result in results])] * 2, p=torch.inf)
    assert (distances + torch.eye(4)).min() > 0.3


@pytest.mark.parametrize(
    ("options", "promise"),
    [
        ({"optimization_level": 0}, oracle.assert_float32_promise),
        ({"enforce_eager": True, "dtype": "auto", "quantize_activations": False}, oracle.assert_auto_promise),
        ({"enforce_eager": True, "max_loras": 1, "async_scheduling": True}, oracle.assert_float32_promise),
        ({"enforce_eager": True, "num_gpu_blocks_override": 9}, oracle.assert_float32_promise),
        slow({"compilation": {"mode": 1}}, oracle.assert_float32_promise),
        slow({"optimization_level": 3}, oracle.assert_float32_promise),
    ],
    ids=["O0", "auto", "one_slot", "small_pool", "mode_1", "O3"],
)
def test_other_engines_keep_the_promise(tiny_llama, mix, options, promise):
    with start(tiny_llama, **options) as llm:
        assert_promise(tiny_llama, generate(llm, PROMPTS, mix), mix, promise)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3_multimodal", "phi3", "gpt2"])
def test_architectures(name, tmp_path):
    model_type, overrides = VARIANTS[name]
    model = save_tiny(tmp_path / "model", model_type, **{"num_hidden_layers": 2, **overrides})
    targets = ["q_proj", "o_proj"] if "moe" in name else "all-linear"
    mix = [save_adapter(model, tmp_path / "adapter", target_modules=targets), None]
    with start(model, enforce_eager=True) as llm:
        assert_promise(model, generate(llm, PROMPTS[3:5], mix), mix)


def test_output_does_not_depend_on_the_batch(llm, mix):
    llm.reset_prefix_cache()
    together = generate(llm, PROMPTS, mix)
    llm.reset_prefix_cache()
    for prompt, lora, expected in zip(PROMPTS, mix, together, strict=True):
        assert torch.equal(generate(llm, [prompt], lora)[0].logprobs, expected.logprobs)


def test_no_prefix_is_shared_across_adapters(tiny_llama, llm, loras):
    (prompt,), each = oracle.random_prompts([40], seed=7), [None, *loras]
    results = [generate(llm, [prompt], lora, 1)[0] for lora in each * 2]
    assert [result.cached_tokens for result in results] == [0] * 4 + [32] * 4
    assert_promise(tiny_llama, results, each * 2)


def test_least_recently_used_slot_is_reused(tiny_llama, loras, monkeypatch):
    loaded, load = [], AdapterSlots._load
    monkeypatch.setattr(AdapterSlots, "_load", lambda self, one: (loaded.append(one.path), load(self, one)))
    a, b, c = loras
    order = [a, b, a, c, a, b]
    with start(tiny_llama, enforce_eager=True, max_loras=2) as llm:
        results = [generate(llm, PROMPTS[:1], lora, 2)[0] for lora in order]
    assert loaded == [lora.path for lora in (a, b, c, b)]
    assert_promise(tiny_llama, results, order)


def test_rewritten_folder_is_a_new_adapter_and_old_requests_keep_theirs(tiny_llama, loras, tmp_path):
    lora, greedy = LoRARequest("policy", 1, tmp_path / "policy"), SamplingParams(temperature=0, max_tokens=4)
    with start(tiny_llama, enforce_eager=True, max_loras=1) as llm:
        results = []
        for source in loras[:2]:
            shutil.copytree(source.path, lora.path, dirs_exist_ok=True)
            results += generate(llm, PROMPTS[-1:], lora)
        waiting = llm.stream(PROMPTS[-1:], greedy, lora_request=lora)
        shutil.rmtree(lora.path)
        for number in range(12):
            other = LoRARequest("other", 2, shutil.copytree(loras[2].path, tmp_path / str(number)))
            generate(llm, [[1]], other, 1)
        assert len(runner_of(llm).adapters._checked) < 12
        outputs = list(waiting)
    assert [token for output in outputs for token in output.outputs[0].token_ids] == results[1].tokens
    assert outputs[0].lora_request == lora
    assert_promise(tiny_llama, results, loras[:2])


def test_adapters_outlast_updates_sleep_and_verify(tiny_llama, mix, tmp_path):
    trained = save_tiny(tmp_path, seed=1)
    with start(tiny_llama) as llm:
        generate(llm, PROMPTS, mix, 1)
        llm.sleep(2)
        llm.update_weights(load_file(f"{trained}/model.safetensors"))
        llm.wake_up()
        assert_promise(trained, generate(llm, PROMPTS, mix), mix)
        assert llm.verify().passed
        llm.reset_prefix_cache()
        assert_promise(trained, generate(llm, PROMPTS, mix), mix)


def test_chat_and_async_engine_take_adapters(tiny_llama, llm, loras):
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=4, n=1)
    (reply,) = llm.chat(messages, params, lora_request=loras[0], use_tqdm=False)
    (expected,) = generate(llm, [reply.prompt_token_ids], loras[0])
    assert reply.outputs[0].token_ids == expected.tokens

    async def main(engine):
        with pytest.raises(RequestError, match="not a folder"):
            await anext(engine.generate("a", params, lora_request=LoRARequest("x", 1, "/absent")))
        return [each async for each in engine.generate(expected.prompt, params, lora_request=loras[0])][-1]

    with AsyncLLM(EngineArgs(tiny_llama, optimization_level=0, **engines.SMALL, **LORA)) as engine:
        assert asyncio.run(main(engine)).outputs[0].token_ids == expected.tokens


def test_a_tied_model_refuses_an_adapter_with_its_own_head(tmp_path):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    head = {"base_model.model.lm_head.weight": torch.ones(301, 72)}
    lora = edited(save_adapter(model, tmp_path / "plain"), tmp_path / "head", tensors=lambda old: old | head)
    with eager(model) as llm, pytest.raises(RequestError, match="no place for 'lm_head"):
        llm.generate("a", lora_request=lora)


def test_engine_without_lora_has_none_of_it(tiny_llama, loras):
    with eager(tiny_llama, enable_lora=False) as llm:
        model = runner_of(llm).model
        assert not any("LoRA" in type(module).__name__ for module in model.modules())
        with pytest.raises(RequestError, match="enable_lora=True"):
            llm.generate("a", lora_request=loras[0])


def edited(lora, folder, config=None, tensors=None):
    shutil.copytree(lora.path, folder)
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | (config or {})))
    if tensors:
        save_file(tensors(load_file(Path(lora.path, weights.name))), weights)
    return replace(lora, lora_path=folder)


def test_bad_adapters_are_refused_and_change_nothing(tiny_llama, llm, loras, tmp_path):
    folders = (tmp_path / str(number) for number in range(100))
    good, up = loras[0], "base_model.model.model.layers.2.mlp.down_proj.lora_B.weight"

    def written(**options):
        return save_adapter(tiny_llama, next(folders), **options)

    def changed(**edits):
        return edited(good, next(folders), **edits)

    def damaged(name, content=None):
        lora = changed()
        file = Path(lora.path, name)
        file.write_bytes(content) if content else file.unlink()
        return lora

    def foreign(**sizes):
        lora = save_adapter(save_tiny(next(folders), **sizes), next(folders), target_modules=["up_proj"])
        return lora, edited(lora, next(folders), config={"base_model_name_or_path": None})

    faults = [
        ("rank 21, above max_lora_rank=20", written(rank_pattern={"layers.2.mlp.down_proj": 21})),
        ("use_dora=True is not supported", written(use_dora=True)),
        ("modules_to_save", written(modules_to_save=["lm_head"])),
        ("no place for '.*embed_tokens", written(target_modules=["embed_tokens", "q_proj"])),
        ("no place for 'lm_head", written(target_modules=["lm_head", "q_proj"])),
        ("bias='all'", changed(config={"bias": "all"})),
        ("init_lora_weights='pissa'", changed(config={"init_lora_weights": "pissa"})),
        ("peft_type='IA3'", changed(config={"peft_type": "IA3"})),
        ("option next_years_trick", changed(config={"next_years_trick": True})),
        ("gives .* the rank 4", changed(config={"r": 4})),
        ("lora_alpha .* must be a number", changed(config={"lora_alpha": "8"})),
        ("lora_alpha .* must be a number", changed(config={"lora_alpha": float("nan")})),
        ("lora_alpha .* must be a number", changed(config={"lora_alpha": 10**400})),
        ("bad pattern", changed(config={"alpha_pattern": {"(": 1}})),
        ("not finite", changed(tensors=lambda tensors: tensors | {up: tensors[up] / 0})),
        ("needs both", changed(tensors=lambda tensors: {k: v for k, v in tensors.items() if k != up})),
        ("no weights", changed(tensors=lambda _: {})),
        ("damaged", damaged("adapter_model.safetensors", b"half")),
        ("not JSON", damaged("adapter_config.json", b"{")),
        ("has no adapter_model.safetensors", damaged("adapter_model.safetensors")),
        ("has no adapter_config.json", LoRARequest("model", 1, tiny_llama)),
        ("must be a LoRARequest", good.path),
    ]
    for sizes in ({"intermediate_size": 64}, {"num_hidden_layers": 2}, {"num_hidden_layers": 4}):
        faults += [("another base model", lora) for lora in foreign(**sizes)]
    before = generate(llm, PROMPTS[:3], loras)
    for message, lora in faults:
        with pytest.raises(RequestError, match=message):
            llm.generate(["a", "b"], lora_request=[good, lora])
    for result, expected in zip(generate(llm, PROMPTS[:3], loras), before, strict=True):
        assert torch.equal(result.logprobs, expected.logprobs)

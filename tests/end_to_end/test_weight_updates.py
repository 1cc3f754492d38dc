"""After an update or a wake, an engine equals a fresh one on the same weights, and has compiled nothing."""

import functools
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from compiled_llm import RequestError
from model_executor.layers.norm import RMSNorm
from model_executor.loader import build
from model_executor.runner import startup
from model_executor.runner.sleep import DeviceMemory
from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import runner_of, start
from tests.support.marks import slow
from tests.support.variants import VARIANTS

PROMPTS = oracle.random_prompts([3, 40])
NORM, DOWN, KEY = (
    "model.norm.weight",
    "model.layers.1.mlp.down_proj.weight",
    "model.layers.0.self_attn.k_proj.weight",
)
eager = functools.partial(start, optimization_level=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("trained"), seed=1)


def weights_of(folder):
    return load_file(f"{folder}/model.safetensors")


def scores(llm):
    results = oracle.generate(llm, PROMPTS, 4)
    assert llm.reset_prefix_cache()
    return torch.cat([result.logprobs for result in results])


def fresh_scores(folder, **options):
    with start(folder, **options) as llm:
        return scores(llm)


@pytest.mark.compiles
@pytest.mark.parametrize("options", [{}, {"optimization_level": 0}], ids=["O2", "O0"])
def test_engine_equals_a_fresh_one_after_each_change(tiny_llama, trained, options):
    new = fresh_scores(trained, **options)
    with start(tiny_llama, **options) as llm:
        old, compilations = scores(llm), llm.compile_report().compilations
        assert not torch.allclose(old, new, atol=0.1)
        oracle.generate(llm, PROMPTS)  # leaves prefixes of the old weights behind
        llm.update_weights(weights_of(trained).items())
        assert torch.equal(scores(llm), new)
        llm.sleep(1)
        llm.wake_up()
        assert torch.equal(scores(llm), new)
        oracle.generate(llm, PROMPTS)
        llm.reload_weights()
        assert torch.equal(scores(llm), old)
        llm.reload_weights(trained)
        oracle.generate(llm, PROMPTS)
        llm.sleep(2)
        llm.wake_up()
        assert torch.equal(scores(llm), new)
        assert llm.compile_report().compilations == compilations


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "gemma3_multimodal", "phi3", "gpt2"])
def test_transformers_own_parameters_refill_a_dropped_model(name, tmp_path):
    model_type, overrides = VARIANTS[name]
    first, second = (
        save_tiny(tmp_path / str(seed), model_type, seed=seed, **{"num_hidden_layers": 2, **overrides})
        for seed in (0, 1)
    )
    model = oracle.transformers_model(second)
    with eager(first) as llm:
        for named_tensors in (model.named_parameters(), model.state_dict()):
            llm.sleep(2)
            llm.update_weights(named_tensors)
            llm.wake_up()
            oracle.assert_float32_promise(second, oracle.generate(llm, PROMPTS, 2))


@pytest.mark.parametrize("asleep", [False, True])
def test_partial_update_leaves_the_rest(tiny_llama, trained, tmp_path, asleep):
    some = {name: weights_of(trained)[name] for name in (NORM, DOWN, KEY)}
    mixed = edited_copy(tiny_llama, tmp_path, tensors=lambda tensors: tensors | some)
    with eager(tiny_llama) as llm, torch.inference_mode():
        if asleep:
            llm.sleep(2)
        llm.update_weights(some)
        llm.wake_up()
        oracle.assert_float32_promise(mixed, oracle.generate(llm, PROMPTS))


def test_tied_weights_go_by_either_name(tmp_path):
    tied = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    name = "model.embed_tokens.weight"
    old = weights_of(tied)[name]
    flipped = edited_copy(tied, tmp_path / "flipped", tensors=lambda tensors: tensors | {name: -old})
    with eager(tied) as llm:
        with pytest.raises(ValueError, match="ties them"):
            llm.update_weights({"lm_head.weight": -old, name: old})
        with pytest.raises(ValueError, match=r"no weight '_orig_mod\.lm_head"):
            llm.update_weights({"_orig_mod.lm_head.weight": -old})
        llm.update_weights({"lm_head.weight": -old})
        oracle.assert_float32_promise(flipped, oracle.generate(llm, PROMPTS))


def test_refused_update_writes_nothing(tiny_llama, trained):
    good = weights_of(trained)
    faults = {
        "did you mean 'model.norm.weight'": {"model.nrom.weight": good[NORM]},
        "no weight 'model.layers.3": {"model.layers.3.mlp.down_proj.weight": good[DOWN]},
        r"shape \[106, 72\], but the model's is \[72, 106\]": {DOWN: good[DOWN].T},
        "must be a torch.Tensor": {NORM: np.ones(72)},
        "torch.int8": {DOWN: good[DOWN].to(torch.int8)},
        "with data": {NORM: good[NORM].to("meta")},
        "holds NaN or infinity": {DOWN: good[DOWN].index_fill(0, torch.tensor(5), torch.nan)},
        "no weight 'junk.inv_freq'": {"junk.inv_freq": good[NORM]},
        "would be rounded": {DOWN: good[DOWN].float() * 1.001},
    }
    with eager(tiny_llama) as llm:
        before = scores(llm)
        for message, fault in faults.items():
            with pytest.raises(ValueError, match=message):
                llm.update_weights(good | fault)
        for message, pairs in {"twice": [*good.items()] * 2, "pairs": good.values(), "empty": []}.items():
            with pytest.raises(ValueError, match=message):
                llm.update_weights(pairs)
        assert torch.equal(scores(llm), before)


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "auto", "quantization": "int4"}, slow({"optimization_level": 2})],
    ids=["float32", "int4", "compiled"],
)
def test_wide_buffers_take_a_trainers_fp32_weights(tiny_llama, trained, tmp_path, options):
    new = {name: tensor.float() * 1.001 for name, tensor in weights_of(trained).items()}
    with eager(edited_copy(trained, tmp_path, tensors=lambda _: new), **options) as llm:
        expected = scores(llm)
    with eager(tiny_llama, weight_dtype="float32", **options) as llm:
        compilations = llm.compile_report().compilations
        llm.sleep(2)
        llm.update_weights(new)
        llm.wake_up()
        assert torch.equal(scores(llm), expected)
        assert llm.compile_report().compilations == compilations


def test_rounding_is_never_silent(tiny_llama, trained, caplog):
    new = {DOWN: weights_of(trained)[DOWN].float() * 1.001}
    with eager(tiny_llama) as llm, pytest.raises(ValueError, match='weight_dtype="float32"'):
        llm.update_weights(new)
    with eager(tiny_llama, dtype="auto") as llm:
        llm.update_weights(new)
        llm.update_weights(new)
    assert caplog.text.count('weight_dtype="float32"') == 1
    with pytest.raises(ValueError, match='set dtype="float32" too'):
        eager(tiny_llama, dtype="bfloat16", weight_dtype="float32")


def test_refused_checkpoint_writes_nothing(tiny_llama, trained, tmp_path):
    faults = {
        "lack the tensor": {"tensors": lambda tensors: {k: v for k, v in tensors.items() if k != NORM}},
        "has the shape": {"tensors": lambda tensors: tensors | {NORM: tensors[NORM][1:]}},
        "differ in norm_eps": {"config": lambda config: config | {"rms_norm_eps": 0.1}},
    }
    with eager(tiny_llama) as llm:
        before = scores(llm)
        for index, (message, edits) in enumerate(faults.items()):
            with pytest.raises(ValueError, match=message):
                llm.reload_weights(edited_copy(trained, tmp_path / str(index), **edits))
        with pytest.raises(ValueError, match="not a folder"):
            llm.reload_weights(tmp_path / "absent")
        assert torch.equal(scores(llm), before)


def test_interrupted_update_is_not_served(tiny_llama, trained, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    targets = RMSNorm.targets
    with eager(tiny_llama) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                RMSNorm, "targets", lambda *args: [each._replace(store=interrupt) for each in targets(*args)]
            )
            llm.update_weights(weights_of(trained))
        with pytest.raises(RequestError, match="cut short"):
            llm.generate("a")
        llm.update_weights(weights_of(trained))
        oracle.assert_float32_promise(trained, oracle.generate(llm, PROMPTS))


def test_dropped_updates_must_be_given_again(tiny_llama, trained):
    new = weights_of(trained)
    with eager(tiny_llama) as llm:
        llm.update_weights(new)
        expected = scores(llm)
        llm.sleep(2)
        llm.wake_up()
        last = new.pop(DOWN)
        llm.update_weights(new)
        with pytest.raises(RequestError, match=f"1 are still missing, such as {DOWN}"):
            llm.generate("a")
        llm.update_weights({DOWN: last})
        assert torch.equal(scores(llm), expected)


def test_a_tensor_that_is_rightly_unread_is_no_update(tiny_llama):
    with eager(tiny_llama) as llm:
        before = scores(llm)
        llm.update_weights({"model.rotary_emb.inv_freq": torch.ones(12)})
        llm.sleep(2)
        llm.wake_up()
        assert torch.equal(scores(llm), before)


def test_waking_survives_a_deleted_checkpoint(tiny_llama, trained, tmp_path):
    with eager(tiny_llama) as llm:
        llm.reload_weights(edited_copy(trained, tmp_path / "step-1"))
        llm.sleep(2)
        shutil.rmtree(tmp_path / "step-1")
        llm.wake_up()
        with pytest.raises(RequestError, match="still missing"):
            llm.generate("a")
        llm.reload_weights(trained)
        oracle.assert_float32_promise(trained, oracle.generate(llm, PROMPTS))


def test_sleep_gives_back_the_pages(tiny_llama):
    """Counts the pages of the mappings themselves, which no other work on the machine can change."""

    def resident(tensor):
        mappings = psutil.Process().memory_maps(grouped=False)
        bounds = ([int(end, 16) for end in mapping.addr.split("-")] for mapping in mappings)
        address = tensor.data_ptr()
        return next(m.rss for m, (low, high) in zip(mappings, bounds, strict=True) if low <= address < high)

    with eager(tiny_llama, load_format="dummy") as llm:
        before, runner = scores(llm), runner_of(llm)
        weight = runner.model.lm_head.matrix.weight
        assert all(cache.any() for cache in runner.caches)
        llm.sleep(1)
        assert not any(cache.any() for cache in runner.caches)
        held = resident(weight)
        assert weight.any()
        llm.sleep(2)
        assert held - resident(weight) >= sum(each.nbytes for each in runner.model.parameters())
        llm.wake_up()
        assert torch.equal(scores(llm), before)


@pytest.mark.compiles
@pytest.mark.parametrize("level", [1, 2])
def test_graphs_are_captured_again_when_memory_moves(tiny_llama, monkeypatch, level):
    """What a GPU does, on memory of torch's own allocator."""
    allocate_state = startup.allocate_state
    monkeypatch.setattr(
        build, "HugePageAllocator", lambda: lambda shape, dtype: torch.empty(shape, dtype=dtype)
    )
    monkeypatch.setattr(
        startup,
        "allocate_state",
        lambda *args: [cache.clone() for cache in allocate_state(*args)],
    )
    with start(tiny_llama, {"cudagraph_check_addresses": True}) as llm:
        before, compilations, runner = scores(llm), llm.compile_report().compilations, runner_of(llm)
        assert isinstance(runner.memory, DeviceMemory)
        llm.sleep(level)
        tensors = [*runner.model.parameters(), *runner.caches]
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
        squatters = [torch.full((tensor.nbytes,), 255, dtype=torch.uint8) for tensor in tensors]
        assert not runner.graphs.dispatcher.is_captured
        llm.wake_up()
        replays = sum(bucket.replays for bucket in llm.compile_report().buckets)
        assert torch.equal(scores(llm), before)
        assert sum(bucket.replays for bucket in llm.compile_report().buckets) > replays
        assert llm.compile_report().compilations == compilations
        assert all(squatter.eq(255).all() for squatter in squatters)

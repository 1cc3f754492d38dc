"""Recurrent layers, windows that free their blocks, and latent attention, against Transformers."""

import pytest
import torch

from compiled_llm import SamplingParams
from compiled_llm.speculation.ngram import NgramDrafter
from compiled_llm.speculation.plan import Plan
from model_executor.layers.context import state_layout
from tests.support import adapters, oracle, zoo
from tests.support.checkpoints import save_tiny
from tests.support.engines import metric, replayed, runner_of, start
from tests.support.marks import slow
from tests.support.spoiling import nan_in_released

HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "mamba", "mamba2", "granitemoehybrid", "jamba", "nemotron_h"]
IN_EVERY_RUN = {("qwen3_5_text", 2), ("jamba", 0), ("mamba2", 0)}
PROMPTS = oracle.random_prompts([40, 3])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return zoo.checkpoints(tmp_path_factory)


@pytest.fixture
def known_texts(monkeypatch):
    """Drafts follow the texts in this list, but for every fifth token."""
    texts = []

    def propose(_, drafts, plan):
        for draft in drafts:
            so_far = draft.sequence.token_ids
            text = next((text for text in texts if text[: len(so_far)] == so_far), [])
            for at in range(len(so_far), len(text)):
                if not plan.offer(draft, text[at] if at % 5 else (text[at] + 1) % zoo.VOCABULARY, 1.0):
                    break

    monkeypatch.setattr(NgramDrafter, "propose", propose)
    monkeypatch.setattr(Plan, "pays", lambda plan, *_: plan.room > 0)
    return texts


def check_every_way_to_run(llm, model, known_texts):
    def run(prompts, max_tokens):
        results = oracle.generate(llm, prompts, max_tokens)
        oracle.assert_float32_promise(model, results)
        return results

    (alone,) = run(oracle.random_prompts([100], seed=1), 20)  # in two chunks
    (next_turn,) = run([[*alone.prompt, *alone.tokens, 5, 6]], 2)
    assert next_turn.cached_tokens == 112
    _, *others = run([[*alone.prompt[:50][::-1], last] for last in range(3)], 2)
    assert [each.cached_tokens for each in others] == [48, 48]

    prompts, scheduler = oracle.random_prompts([30, 46, 31, 5], seed=2), llm._engine._scheduler
    step = scheduler.schedule

    def preempt_once():
        if (
            scheduler._running[1:]
            and scheduler._running[1].num_output_tokens == 7
            and not metric(llm, "preemptions")
        ):
            scheduler._preempt(scheduler._running[1])
        return step()

    scheduler.schedule = preempt_once
    known_texts += [each.prompt + each.tokens for each in run(prompts, 12)]
    assert metric(llm, "num_preemptions") and not metric(llm, "num_draft_tokens")
    run(prompts, 12)
    assert 0 < metric(llm, "num_accepted_tokens") < metric(llm, "num_draft_tokens")


@pytest.mark.parametrize(
    ("model_type", "level"),
    [
        pytest.param(*each, marks=[pytest.mark.compiles, *[pytest.mark.slow] * (each not in IN_EVERY_RUN)])
        for each in [(name, level) for name in [*HYBRIDS, "gemma3_text", "deepseek_v3"] for level in (0, 2)]
    ],
)
def test_alone_batched_chunked_preempted_speculated_and_on_a_prefix_hit(
    saved, known_texts, model_type, level
):
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    with zoo.start(saved(model_type), level, speculative_config=speculation) as llm, nan_in_released(llm):
        has_blocks = any(pool.block_size for pool in runner_of(llm).pools)
        assert has_blocks == (model_type not in ("mamba", "mamba2"))
        check_every_way_to_run(llm, saved(model_type), known_texts)
        if level:
            assert any(kind == "full_decode" for kind, _ in replayed(llm))
            assert llm.compile_report().unrecorded_ops == []
            assert llm.verify()


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["lfm2", "mamba"])
def test_a_recurrent_model_drafts_for_a_hybrid(saved, monkeypatch, draft):
    monkeypatch.setattr(Plan, "pays", lambda plan, *_: plan.room > 0)
    monkeypatch.setattr("compiled_llm.speculation.draft_model._HOPED_SAVING", 1e9)
    params, answers = SamplingParams(temperature=0, ignore_eos=True, detokenize=False), []
    for config in (None, {"model": saved(draft), "num_speculative_tokens": 3}):
        with zoo.start(saved("lfm2"), speculative_config=config) as llm:
            answers.append([each.outputs[0].token_ids for each in llm.generate(PROMPTS, params)])
            if config:
                drafted = metric(llm, "num_draft_tokens")
                assert drafted and (metric(llm, "num_accepted_tokens") == drafted) == (draft == "lfm2")
    assert answers[0] == answers[1]


def test_a_recurrent_draft_gets_its_share_of_a_given_size(saved):
    options = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 300_000}
    with zoo.start(saved("lfm2"), speculative_config={"model": saved("mamba2")}, **options) as llm:
        assert runner_of(llm).draft.pools[0].num_blocks


def test_no_state_outlives_its_weights_or_a_sleep(saved, tmp_path):
    old, new = saved("lfm2"), zoo.save(tmp_path, "lfm2", seed=1)
    with zoo.start(old, async_scheduling=True) as llm:
        for model, change in (
            (old, lambda: None),
            (new, lambda: llm.update_weights(oracle.transformers_model(new).state_dict())),
            (old, llm.reload_weights),
            (old, lambda: (llm.sleep(2), llm.wake_up())),
        ):
            change()
            results = oracle.generate(llm, PROMPTS)
            oracle.assert_float32_promise(model, results)
            assert results[0].cached_tokens == 0
        params = [
            SamplingParams(seed=seed, n=n, ignore_eos=True, detokenize=False) for seed, n in ((1, 2), (2, 1))
        ]
        both, second = llm.generate([list(range(40))] * 2, params, use_tqdm=False)
        assert both.outputs[1].token_ids == second.outputs[0].token_ids


def test_one_slot_is_enough_and_less_is_refused_with_the_size(saved):
    options = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1000}
    with pytest.raises(ValueError, match=r"state of one sequence .* at least (\d+)") as raised:
        zoo.start(saved("mamba2"), **options)
    options["kv_cache_memory_bytes"] = int(str(raised.value).split()[-1].rstrip("."))
    with zoo.start(saved("mamba2"), **options) as llm:
        assert runner_of(llm).pools[0].num_blocks == 1
        oracle.assert_float32_promise(saved("mamba2"), oracle.generate(llm, PROMPTS))
        assert llm.verify()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next"])
def test_two_ranks_of_a_hybrid(saved, model_type):
    with zoo.start(saved(model_type), tensor_parallel_size=2, max_logprobs=-1) as llm:
        for _ in range(2):
            oracle.assert_float32_promise(saved(model_type), adapters.generate(llm, PROMPTS, None))


@pytest.mark.compiles
@pytest.mark.parametrize("options", [{"optimization_level": 0}, slow({}), slow({"block_size": 12})], ids=str)
def test_with_a_window_of_21_a_sequence_of_210_tokens_runs_in_8_blocks(tmp_path, options):
    model = save_tiny(tmp_path, "mistral", sliding_window=21)
    with start(model, num_gpu_blocks_override=8, **options) as llm, nan_in_released(llm):
        oracle.assert_float32_promise(model, oracle.generate(llm, oracle.random_prompts([190]), 20))
        assert not metric(llm, "num_preemptions")


@pytest.mark.compiles
@pytest.mark.parametrize("model_type", ["qwen3_5_text", slow("mamba"), slow("mamba2"), slow("deepseek_v3")])
def test_on_cpu_no_bit_depends_on_the_batch_or_on_a_snapshot(saved, model_type):
    prompts = oracle.random_prompts([50, 70, 3])
    with zoo.start(saved(model_type), 2) as llm:
        alone = oracle.generate(llm, prompts[1:2])[0]
        on_a_hit = oracle.generate(llm, prompts[1:2])[0]
        llm.reset_prefix_cache()
        batched = oracle.generate(llm, prompts)[1]
    assert on_a_hit.cached_tokens == 64
    assert torch.equal(alone.logprobs, on_a_hit.logprobs) and torch.equal(alone.logprobs, batched.logprobs)


def test_the_cache_of_deepseek_takes_little_more_than_its_latent(saved):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 2}
    with zoo.start(saved("deepseek_v3", **sizes), dtype="auto", load_format="dummy") as llm:
        (block_bytes,) = state_layout(runner_of(llm).model).block_bytes
    assert block_bytes <= 1.1 * 2 * 16 * (512 + 64) * torch.float16.itemsize


@pytest.mark.parametrize(
    "model_type", ["deepseek_v2", slow("minicpm3"), slow("glm4_moe_lite"), slow("kimi_linear")]
)
def test_latent_attention_is_recognized_and_takes_new_weights(saved, tmp_path, model_type):
    new = zoo.save(tmp_path, model_type, seed=1)
    with zoo.start(saved(model_type)) as llm:
        assert "a latent cache" in runner_of(llm).model.spec.attention_features
        llm.reload_weights(new)
        oracle.assert_float32_promise(new, oracle.generate(llm, PROMPTS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@pytest.mark.parametrize(("model_type", "layers"), [("qwen3_5_text", 2), ("mamba", 1), ("deepseek_v3", 1)])
def test_through_the_triton_kernels(saved, model_type, layers):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("Triton's interpreter is off")
    mixed = {"full_attention_interval": 2} if layers > 1 else {}
    model = saved(model_type, num_hidden_layers=layers, **mixed)
    with zoo.start(model, kernel_backend="triton", attention_backend="triton") as llm:
        for _ in range(2):
            oracle.assert_float32_promise(model, oracle.generate(llm, oracle.random_prompts([19, 2]), 2))

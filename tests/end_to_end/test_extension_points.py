"""A recurrent layer and a weight format, each from one file that the engine knows nothing of."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from compiled_llm import SamplingParams
from compiled_llm.plugins import Plugin
from model_executor.formats import registry as formats
from model_executor.models import registry as models
from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import metric, replayed, start
from tests.support.marks import slow
from tests.support.toy_format import normalised

# An op that keeps state runs between the compiled pieces, as attention does.
SPLIT = {"splitting_ops": ["compiled_llm::paged_attention", "compiled_llm::decaying_sum"]}


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setattr(models, "_MODELS", dict(models._MODELS))
    plugin = Plugin("toys")
    plugin.add_model("Hybrid", "tests.support.toy_recurrent:Hybrid")
    plugin.add_model("Recurrent", "tests.support.toy_recurrent:Recurrent")
    plugin.add_format("row-scaled", "tests.support.toy_format:RowScaled")
    yield
    del formats.ADDED_FORMATS["row-scaled"]


def start_with(backend, model, compilation, **options):
    if backend is None:
        return start(model, optimization_level=0, **options)
    return start(model, {"backend": backend, **compilation}, **options)


def decayed(x):
    age = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    return torch.where(age >= 0, 0.5 ** age.clamp(min=0), 0) @ x


@torch.no_grad()
def assert_equals_the_whole_sequence_at_once(folder, architecture, results):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: decayed(x))
    model.model.norm.register_forward_pre_hook(lambda _, inputs: decayed(*inputs))
    if architecture == "Recurrent":
        del model.model.layers[:]
    for each in results:
        logits = model(torch.tensor([each.prompt + each.tokens[:-1]])).logits[0, len(each.prompt) - 1 :]
        torch.testing.assert_close(
            each.logprobs, logits.log_softmax(-1), rtol=0, atol=oracle.LOGPROB_TOLERANCE
        )


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("Hybrid", None), ("Hybrid", "eager"), slow("Hybrid", "inductor"), ("Recurrent", None)],
)
def test_a_recurrent_layer_is_right_when_chunked_padded_preempted_and_repeated(
    tiny_llama, architecture, backend
):
    options = {
        "num_gpu_blocks_override": 8,
        "max_num_seqs": 3,
        "hf_overrides": {"architectures": [architecture]},
    }
    with start_with(backend, tiny_llama, SPLIT, **options) as llm:
        for lengths in ([110, 1], [30, 46, 31, 5], [30, 46, 31, 5]):
            results = oracle.generate(llm, oracle.random_prompts(lengths), 12)
            assert_equals_the_whole_sequence_at_once(tiny_llama, architecture, results)
        assert metric(llm, "num_preemptions") or architecture == "Recurrent"
        assert not backend or ("full_decode", 4) in replayed(llm)
        params = [SamplingParams(seed=seed, n=n, ignore_eos=True) for seed, n in ((1, 2), (2, 1))]
        both, second = llm.generate([list(range(40))] * 2, params, use_tqdm=False)
        assert both.outputs[1].token_ids == second.outputs[0].token_ids
        assert llm.verify()


@pytest.mark.compiles
@pytest.mark.parametrize("backend", [None, "eager", slow("inductor")])
def test_a_weight_format_loads_runs_updates_and_verifies(tmp_path, backend):
    def rounded(tensors):
        return {name: torch.mul(*normalised(x)) if x.ndim == 2 else x for name, x in tensors.items()}

    first, second = (
        save_tiny(tmp_path / str(seed), dtype=torch.float32, seed=seed, tie_word_embeddings=True)
        for seed in (0, 1)
    )
    with start_with(backend, first, {}, quantization="row-scaled") as llm:
        assert {x.dtype for x in llm._engine.runner.model.parameters() if x.shape[1:] > (1,)} == {
            torch.float16
        }
        for folder in (first, second):
            llm.reload_weights(folder)
            decoded = edited_copy(folder, f"{folder}-decoded", tensors=rounded)
            oracle.assert_float32_promise(decoded, oracle.generate(llm, oracle.random_prompts([20, 3])))
        assert llm.verify().passed


def test_a_format_is_refused_by_name_where_it_cannot_work(tiny_llama, tmp_path):
    with pytest.raises(ValueError, match=r"one of int8, int4, .*, row-scaled; got 'nf4'"):
        start(tiny_llama, quantization="nf4")
    experts = save_tiny(tmp_path, "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    with pytest.raises(ValueError, match="RowScaled cannot hold experts"):
        start(experts, quantization="row-scaled", optimization_level=0)

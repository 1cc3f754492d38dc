"""Every kind of model gives the same results when it is cut into stages, which here share one process."""

from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

from compiled_llm import EngineArgs
from compiled_llm.cli.main import main
from model_executor.layers.context import state_layout
from model_executor.models import registry
from model_executor.models.llama import Llama
from model_executor.models.partition import partition
from model_executor.models.spec import LayerSpec, ModelSpec
from tests.support import adapters, engines, oracle, stages, zoo
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import FUSIONS, runner_of
from tests.support.gguf_files import save_gguf
from tests.support.marks import slow
from tests.support.pooling import TEXTS, assert_close, outputs_of, save_pooling
from tests.support.ranks import PROMPTS, answers, assert_same, one_rank_answers
from tests.support.variants import VARIANTS

KERNELS = {"kernel_backend": "cpu", "attention_backend": "cpu"}


def start(model, count=2, level=0, **options):
    with stages.in_this_process():
        return engines.start(
            model, optimization_level=level, pipeline_parallel_size=count, max_logprobs=-1, **options
        )


def start_imported(model, count=2, level=0, **options):
    with stages.in_this_process():
        return zoo.start(model, level, pipeline_parallel_size=count, **options)


def save(folder, variant, **changes):
    model_type, options = VARIANTS[variant]
    return save_tiny(folder, model_type, **options | {"num_hidden_layers": 3} | changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return zoo.checkpoints(tmp_path_factory)


@pytest.mark.parametrize("variant", [each if each in ("qwen3", "gpt2") else slow(each) for each in VARIANTS])
def test_built_in_families_with_a_layer_in_each_stage(tmp_path, variant, caplog):
    model = save(tmp_path, variant)
    with start(model, 3) as llm:
        assert_same(answers(llm), one_rank_answers(model))
        first, middle, last = (dict(each.model.named_parameters()) for each in runner_of(llm).stages)
    assert all(".1." in name for name in middle)
    assert not any(".1." in name or ".2." in name for name in first)
    assert not any(".0." in name or ".1." in name for name in last)
    assert "gives no use" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "count"),
    [
        ("lfm2", 4),
        *(slow(name, 2) for name in ("gpt_neox", "opt", "bloom", "mixtral", "deepseek_v3", "gpt_oss")),
        *(slow(name, 4) for name in ("qwen3_next", "jamba", "mamba2", "gemma3_text", "llama4_text")),
    ],
)
def test_imported_models(saved, model_type, count):
    with start_imported(saved(model_type), count) as llm:
        oracle.assert_float32_promise(saved(model_type), zoo.generate(llm))


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 2])
def test_several_values_cross_a_cut(saved, level):
    """Each layer of Gemma 4 has an embedding of its own."""
    model = saved("gemma4_text", num_kv_shared_layers=0)
    with start_imported(model, 3, level) as llm:
        assert runner_of(llm).stages[1].model.received_features > 96
        oracle.assert_float32_promise(model, zoo.generate(llm))


@pytest.mark.slow
def test_layers_that_share_a_cache_are_not_parted(saved):
    model = saved("gemma4_text")
    with pytest.raises(ValueError, match=r"can have at most 1, as layers from 1 on read the KV cache"):
        start_imported(model)
    with pytest.raises(ValueError, match="cuts before layer 3, but layers from 3 on read the KV cache"):
        start_imported(model, pipeline_layer_partition=[3, 1])


@pytest.mark.slow
def test_a_compiled_hybrid(saved):
    with start_imported(saved("qwen3_next"), 2, 2) as llm:
        oracle.assert_float32_promise(saved("qwen3_next"), zoo.generate(llm))


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_each_stage_compiles_only_its_layers(tmp_path, backend, caplog):
    model, compilation = save(tmp_path, "llama_linear", num_hidden_layers=4), {"backend": backend}
    with start(model, 2, 2, compilation=compilation) as llm:
        assert_same(answers(llm), one_rank_answers(model))
        for stage in runner_of(llm).stages:
            report = stage.graphs.report
            assert report.pieces == 3 and len(stage.caches) == 4
            assert all(report.pass_matches[name] for name in FUSIONS)
            assert any(bucket.replays for bucket in report.buckets if bucket.kind == "full_decode")
    assert "Tracing the model" in caplog.text and "Tracing every layer" not in caplog.text


@pytest.mark.slow
def test_stages_divide_a_cache_that_windows_and_full_layers_share(tmp_path):
    model = save(tmp_path, "gemma3", num_hidden_layers=12, sliding_window_pattern=3)
    with engines.start(model, optimization_level=0, **KERNELS) as llm:
        (whole,) = state_layout(runner_of(llm).model).block_bytes
    with start(model, **KERNELS) as llm:
        assert [state_layout(each.model).block_bytes for each in runner_of(llm).stages] == [[whole // 2]] * 2
        assert_same(answers(llm), one_rank_answers(model))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"kv_cache_dtype": "int8"}, {}], ids=str)
def test_quantized_models_and_gguf_files(tmp_path, options):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True, **sizes)
    model = model if options else save_gguf(model, tmp_path / "model.gguf", lambda _: "Q8_0")[0]
    options = {"quantize_activations": False, **options, **KERNELS}
    with start(model, **options) as llm:
        assert_same(answers(llm), one_rank_answers(model, **options))


@pytest.mark.slow
def test_a_stored_head_that_contradicts_the_tie(tiny_llama, tmp_path):
    model = edited_copy(tiny_llama, tmp_path, lambda config: config | {"tie_word_embeddings": True})
    with start(model, 3) as llm:
        assert_same(answers(llm), one_rank_answers(tiny_llama))


@pytest.mark.slow
def test_an_encoder_pools_in_its_last_stage(tmp_path):
    folder = save_pooling(tmp_path, modules=[("Pooling", {"pooling_mode_mean_tokens": True})])
    with start(folder, max_num_batched_tokens=None) as llm:
        found = [each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)]
    assert_close(found, [rows.mean(0) for rows in outputs_of(folder, TEXTS)])


def test_new_weights_are_checked_by_every_stage_and_survive_sleep(tmp_path):
    model, other = (save_tiny(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    weights, before = load_file(Path(other, "model.safetensors")), one_rank_answers(model)
    with start(model, 3) as llm:
        # The first stage has no use for either.
        for name in ("model.norm.weight", "model.layers.9.mlp.up_proj.weight"):
            with pytest.raises(ValueError, match=name):
                llm.update_weights(weights | {name: weights["model.norm.weight"][:-1]})
            assert_same(answers(llm), before)
        llm.update_weights(weights)
        llm.sleep(2)
        llm.wake_up()
        with pytest.raises(ValueError, match="weights"):
            answers(llm)
        llm.update_weights(weights)
        assert_same(answers(llm), one_rank_answers(other))
        llm.reload_weights()
        llm.sleep(2)
        llm.wake_up()
        assert_same(answers(llm), before)


@pytest.mark.slow
def test_adapters_of_which_one_touches_a_single_stage(tiny_llama, tmp_path):
    every = adapters.save_adapter(tiny_llama, tmp_path / "every", r=5)
    last = adapters.save_adapter(
        tiny_llama, tmp_path / "last", seed=1, target_modules=["q_proj"], layers_to_transform=[2]
    )
    with start(tiny_llama, 3, **adapters.LORA) as llm:
        mix = [every, None, last]
        adapters.assert_promise(tiny_llama, adapters.generate(llm, PROMPTS, mix), mix)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_each_stage_stores_its_own_weights(tmp_path, tied):
    model = save_tiny(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=tied)
    compilation, hits = {"mode": 0, "cudagraph_mode": "NONE"}, []
    expected = one_rank_answers(model)
    # Stages in the middle have the same shapes, and must not take each other's weights.
    for layers in ([1, 1, 1, 1], [1, 1, 1, 1], [1, 2, 1], [2, 1, 1]):
        options = {"compilation": compilation, "store_weights": "map", "pipeline_layer_partition": layers}
        with start(model, len(layers), 2, **options) as llm:
            assert_same(answers(llm), expected)
            hits.append(llm.compile_report().weights_cache_hit)
    assert hits == [False, True, False, False]


def test_a_step_that_a_stage_refuses_is_no_mere_refusal(tiny_llama, monkeypatch):
    """Ranks go on after a ValueError, and the next stage would wait for this step's rows."""
    with start(tiny_llama) as llm:
        monkeypatch.setattr(runner_of(llm).stages[0], "submit", mock.Mock(side_effect=ValueError("no")))
        with pytest.raises(RuntimeError, match="cannot skip a step: no"):
            answers(llm)


class OwnForward(Llama):
    def forward(self, batch, caches):
        return -super().forward(batch, caches)


def test_a_model_with_a_forward_of_its_own_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setitem(registry._MODELS, "LlamaForCausalLM", f"{__name__}:OwnForward")
    with pytest.raises(ValueError, match="OwnForward has a forward of its own and no keep_stage"):
        EngineArgs(tiny_llama, pipeline_parallel_size=2).create_engine_config()


@pytest.mark.parametrize(
    ("vocabulary", "count", "expected"),
    [
        (100, 2, [15, 15]),
        (49152, 2, [16, 14]),
        (73728, 3, [11, 11, 8]),
        (10**7, 2, [29, 1]),
        (100, 30, [1] * 30),
    ],
)
def test_the_last_stage_has_fewer_layers_for_its_head(vocabulary, count, expected):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_heads": 9, "num_kv_heads": 3, "head_dim": 64}
    unused = dict.fromkeys(("checkpoint_dtype", "max_position_embeddings", "norm_eps", "activation"))
    spec = ModelSpec(
        architecture="LlamaForCausalLM",
        vocab_size=vocabulary,
        layers=(LayerSpec(rope=object()),) * 30,
        tie_embeddings=True,
        attention_scale=1,
        **sizes | unused,
    )
    assert partition(spec, count) == expected
    with pytest.raises(ValueError, match="has 20 layers, but the model has 30"):
        partition(spec, 2, [10, 10])


def test_check_names_the_stages(tiny_llama, capsys):
    with stages.in_this_process():
        assert main(["check", tiny_llama, "-pp", "2", "--pipeline-layer-partition", "1,2"]) == 0
    assert "stages   1, 2 layers" in capsys.readouterr().out

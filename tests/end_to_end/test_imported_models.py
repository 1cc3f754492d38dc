"""Models that are imported from Transformers, with each feature of the engine."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import transformers

from compiled_llm import SamplingParams
from model_executor.checkpoint import Checkpoint
from model_executor.models.recipe import store
from tests.support import adapters, oracle, own_model, zoo
from tests.support.checkpoints import TINY, edited_copy, randomise, save_tiny
from tests.support.compressed_checkpoints import group, save_compressed, save_compressed_experts
from tests.support.engines import runner_of, start
from tests.support.marks import slow

PROMPTS = oracle.random_prompts([40, 3])
SHALLOW = {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return zoo.checkpoints(tmp_path_factory)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_oss",
        "gpt_neox",
        *map(slow, ["gemma4_text", "deepseek_v3", "glm4_moe", "llama4_text", "olmo2", "cohere2", "granite"]),
        *map(slow, ["starcoder2", "bloom"]),
    ],
)
def test_a_decode_step_is_one_native_call(saved, model_type):
    with zoo.start(saved(model_type), level=2) as llm:
        oracle.assert_float32_promise(saved(model_type), zoo.generate(llm))
        report = llm.compile_report()
        assert any(bucket.kind == "full_decode" and bucket.replays for bucket in report.buckets)
        assert report.unrecorded_ops == []
        program = runner_of(llm).graphs.forward.stored
        assert program.ungraphed == program.split_ops, "a mixed step replays all that lies between attentions"
        assert llm.verify()


@pytest.mark.parametrize(("model_type", "tensors"), [("gemma4_text", 4), ("mpt", 8)])
def test_shared_caches_and_attention_that_is_written_out(saved, model_type, tensors):
    with zoo.start(saved(model_type)) as llm:
        oracle.assert_float32_promise(saved(model_type), zoo.generate(llm))
        assert len(runner_of(llm).caches) == tensors


@pytest.mark.slow
@pytest.mark.compiles
def test_an_imported_llama_has_the_fusions_of_the_built_in_one(tiny_llama):
    with start(tiny_llama) as built_in, start(tiny_llama, model_impl="transformers") as imported:
        expected, actual = (llm.compile_report().pass_matches for llm in (built_in, imported))
    assert actual | {"eliminate_noops": 0} == expected | {"eliminate_noops": 0}


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [4.0] * 12}


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ({"hidden_act": "gelu"}, 384),
        slow({"rope_scaling": LONG_ROPE | {"original_max_position_embeddings": 128}}, 128),
        pytest.param({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 384, marks=pytest.mark.slow),
    ],
)
def test_auto_imports_what_a_built_in_family_refuses(tmp_path, overrides, length):
    model = save_tiny(tmp_path, **overrides)
    with pytest.raises(ValueError, match="With model_impl auto"):
        start(model, model_impl="vllm")
    with start(model, optimization_level=0) as llm:
        assert runner_of(llm).context.max_model_len == length
        oracle.assert_float32_promise(model, oracle.generate(llm, PROMPTS))


def test_the_text_model_of_a_multimodal_checkpoint_loads(tmp_path, caplog):
    model = save_tiny(tmp_path, "gemma3")
    with zoo.start(model) as llm:
        oracle.assert_float32_promise(model, oracle.generate(llm, PROMPTS))
    assert "no use" not in caplog.text


@pytest.mark.parametrize("model_type", ["gpt_neox", slow("glm4_moe")])
def test_adapters_go_by_the_names_of_transformers(saved, tmp_path, model_type):
    model, targets = saved(model_type), ["query_key_value", "dense_4h_to_h", "k_proj", "o_proj"]
    loras = [adapters.save_adapter(model, tmp_path / "lora", r=4, target_modules=targets), None]
    with zoo.start(model, max_logprobs=-1, **adapters.LORA) as llm:
        adapters.assert_promise(model, adapters.generate(llm, PROMPTS, loras), loras)


def test_new_weights_come_as_a_trainer_has_them_or_as_a_checkpoint_does(saved, tmp_path):
    old, new = saved("glm4_moe", **SHALLOW), zoo.save(tmp_path, "glm4_moe", seed=1, **SHALLOW)
    with zoo.start(old) as llm:
        llm.update_weights(oracle.transformers_model(new).state_dict())
        oracle.assert_float32_promise(new, oracle.generate(llm, PROMPTS))
        llm.reload_weights()
        oracle.assert_float32_promise(old, oracle.generate(llm, PROMPTS))


@pytest.mark.parametrize("model_type", ["gpt_oss", slow("gpt2"), slow("deepseek_v3")])
def test_int8_weights_are_smaller_and_close(saved, model_type):
    # With every expert chosen, rounding cannot send a token to another.
    model, sizes, results = saved(model_type, num_experts_per_tok=8, topk_group=2, **SHALLOW), [], []
    prompts = oracle.random_prompts([40, 3] * 16)  # since the divergence of a few tokens is mostly chance
    for quantization in (None, "int8"):
        with zoo.start(model, quantization=quantization) as llm:
            sizes.append(sum(each.nbytes for each in runner_of(llm).model.parameters()))
            results.append([each.logprobs for each in oracle.generate(llm, prompts, 1)])
    assert sizes[1] < 0.55 * sizes[0]
    assert 0 < oracle.mean_kl(*results) < 5e-3


@pytest.mark.slow
def test_a_compressed_checkpoint(saved, tmp_path):
    groups = {"a": group(num_bits=8, strategy="channel")}
    model = save_compressed(saved("olmo2", **SHALLOW), tmp_path / "compressed", groups)
    with zoo.start(model) as llm:
        oracle.assert_float32_promise(model, oracle.generate(llm, PROMPTS))


@pytest.mark.slow
def test_compressed_experts(saved, tmp_path):
    groups = {"a": group(num_bits=8, strategy="channel")}
    model, exact = save_compressed_experts(saved("qwen3_moe"), tmp_path / "compressed", groups)
    with zoo.start(model) as llm:
        oracle.assert_float32_promise(exact, oracle.generate(llm, PROMPTS))


@pytest.mark.slow
def test_an_imported_model_drafts_for_another(saved):
    model, params = saved("gpt_neox"), SamplingParams(temperature=0, ignore_eos=True, detokenize=False)
    answers = []
    for draft in (None, {"model": saved("olmo2", **SHALLOW), "num_speculative_tokens": 2}):
        with zoo.start(model, speculative_config=draft) as llm:
            answers.append([each.outputs[0].token_ids for each in llm.generate(PROMPTS, params)])
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granite", "glm4_moe", "deepseek_v3", "gpt_neox", "olmo2"])
def test_two_ranks(saved, model_type):
    with zoo.start(saved(model_type), tensor_parallel_size=2, max_logprobs=-1) as llm:
        oracle.assert_float32_promise(saved(model_type), adapters.generate(llm, PROMPTS, None))


def test_a_model_that_changes_its_weights_as_it_loads_is_refused(saved):
    with pytest.raises(ValueError, match=r"_init_weights changes the stored .*weight with aten.zero_"):
        zoo.start(saved("youtu", pad_token_id=1))


def test_ranks_need_a_plan(saved):
    with pytest.raises(ValueError, match="no plan to divide it"):
        zoo.start(saved("bloom"), tensor_parallel_size=2)


def test_a_damaged_recipe_is_made_again(saved, tmp_path):
    options = {"compilation": {"cache_dir": str(tmp_path)}}
    zoo.start(saved("gpt_neox", **SHALLOW), **options).close()
    (recipe,) = tmp_path.rglob("recipe.json")
    whole = recipe.read_text()
    recipe.write_text(whole.replace("1e-05", "0.1"))
    store._latest.clear()
    with zoo.start(saved("gpt_neox", **SHALLOW), **options) as llm:
        oracle.assert_float32_promise(saved("gpt_neox", **SHALLOW), oracle.generate(llm, PROMPTS))
    assert "1e-05" in whole and recipe.read_text() == whole


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A checkpoint, with the model itself as its oracle."""
    model = own_model.OwnForCausalLM(own_model.OwnConfig(**TINY)).eval()
    randomise(model, 0)
    model.save_pretrained(tmp_path / "own")
    monkeypatch.setattr(oracle, "transformers_model", lambda *_: model)
    return tmp_path / "own"


def test_a_model_that_is_registered_with_the_auto_classes(own, monkeypatch):
    with pytest.raises(ValueError, match=r"OwnForCausalLM .* neither built in nor"):
        zoo.start(str(own))
    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "own", own_model.OwnConfig)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content
    monkeypatch.setitem(classes, own_model.OwnConfig, own_model.OwnForCausalLM)
    with zoo.start(str(own), model_impl="auto") as llm:
        oracle.assert_float32_promise(own, oracle.generate(llm, PROMPTS))


def test_two_scripts_with_one_class_name_get_a_recipe_each(own, tmp_path, monkeypatch):
    keys = set()
    for name in ("first.py", "second.py", "<stdin>", "<stdin>"):
        script = types.ModuleType("script")
        script.__file__, source = str(tmp_path / name), Path(own_model.__file__).read_text()
        if name.endswith(".py"):
            (tmp_path / name).write_text(source)
        monkeypatch.setitem(sys.modules, "script", script)
        exec(source, vars(script))
        with monkeypatch.context() as patch:
            patch.setitem(
                transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content,
                script.OwnConfig,
                script.OwnForCausalLM,
            )
            keys.add(tuple(store._own_code(Checkpoint(str(own)), {"model_type": "own"}, False)))
    assert len(keys) == 4


def with_code(model, folder, code):
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edited_copy(model, folder, config=lambda values: values | {"auto_map": auto_map})
    (folder / "own.py").write_text(code)
    return str(folder)


def test_the_code_of_a_checkpoint_runs_only_if_it_is_trusted(own, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = with_code(own, tmp_path / "coded", Path(own_model.__file__).read_text())
    with zoo.start(model, model_impl="auto", trust_remote_code=True) as llm:
        oracle.assert_float32_promise(own, oracle.generate(llm, PROMPTS))
    with pytest.raises(ValueError, match="set trust_remote_code=True"):
        zoo.start(model, model_impl="auto")


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_it_never_runs_where_a_known_class_fits(tiny_llama, tmp_path, model_impl):
    model = with_code(tiny_llama, tmp_path / "coded", "raise SystemExit('this ran')")
    with zoo.start(model, model_impl=model_impl, trust_remote_code=True) as llm:
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, PROMPTS))


@pytest.mark.compiles
def test_a_warm_start_imports_no_transformers(saved, pytestconfig):
    zoo.start(saved("gpt_oss"), level=2).close()
    script = """
import sys
from tests.support.engines import start
start(sys.argv[1], skip_tokenizer_init=True, max_model_len=200).generate([[5, 6]])
print({"torch._dynamo", "torch._inductor", "sympy", "transformers"} & sys.modules.keys())"""
    command = [sys.executable, "-c", script, saved("gpt_oss")]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True) == "set()\n"

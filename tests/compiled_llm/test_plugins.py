import json
import tomllib
from pathlib import Path

import pytest

from compiled_llm import CompiledLLM, EngineArgs, SamplingParams, plugins
from compiled_llm.cli.main import main
from model_executor.attention import backends
from model_executor.models import registry
from model_executor.transfer import connector

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
PROMPTS = ["A prompt that is longer than one block of the cache", "Short"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes the metadata that pip would, and undoes afterwards what the plugin registers."""
    monkeypatch.setattr(plugins, "_loaded", {})
    monkeypatch.setattr(backends, "_backends", dict(backends._backends))
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))

    def install(entry_points):
        metadata = tmp_path / "plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
        lines = [
            f"[{plugins.ENTRY_POINT_GROUP}]",
            *(f"{name} = {path}" for name, path in entry_points.items()),
        ]
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def example(install, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(project["entry-points"][plugins.ENTRY_POINT_GROUP])
    monkeypatch.syspath_prepend(EXAMPLE)


def logits(llm):
    """The best logit at each greedy step."""
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    outputs = [output.outputs[0] for output in llm.generate(PROMPTS, params, use_tqdm=False)]
    return [step[token].logprob for o in outputs for token, step in zip(o.token_ids, o.logprobs, strict=True)]


def start(model, **options):
    return CompiledLLM(model, **{"O": 0, "dtype": "float32", "logprobs_mode": "raw_logits", **options})


@pytest.fixture(scope="module")
def reference(tiny_llama):
    with start(tiny_llama) as llm:
        return logits(llm)


def test_a_plugins_model(example, tiny_llama, reference):
    with start(tiny_llama, hf_overrides={"architectures": ["SharpLlamaForCausalLM"]}) as llm:
        assert logits(llm) == pytest.approx([2 * logit for logit in reference], abs=1e-4)


def register_connector(plugin):
    plugin.add_kv_connector("Mine", "tests.support.tiers:ScriptedConnector")


def test_a_plugins_connector(install, tiny_llama, monkeypatch):
    monkeypatch.setattr(connector, "_CONNECTORS", dict(connector._CONNECTORS))
    install({"mine": f"{__name__}:register_connector"})
    with start(tiny_llama, kv_transfer_config={"kv_connector": "Mine", "kv_role": "kv_both"}) as llm:
        for cached in (0, 32):
            (output,) = llm.generate({"prompt_token_ids": [5] * 40}, SamplingParams(max_tokens=1))
            assert output.num_cached_tokens == cached and llm.reset_prefix_cache()


def test_a_plugins_attention(example, tiny_llama, reference):
    with start(tiny_llama, attention_backend="sdpa") as llm:
        assert llm.config.attention_config.attention_backend == "sdpa"
        assert logits(llm) == pytest.approx(reference, abs=1e-4)


@pytest.mark.compiles
def test_a_plugins_pass(example, tiny_llama, reference):
    compilation = {"backend": "eager", "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    kernels = {"kernel_backend": "reference", "attention_backend": "reference"}
    with start(tiny_llama, O=2, expand_silu=True, compilation_config=compilation, **kernels) as llm:
        assert llm.compile_report().pass_matches["ExpandSilu"] == 3
        assert logits(llm) == pytest.approx(reference, abs=1e-4)


def test_a_plugins_flag_fills_what_the_user_left_unset(example, tiny_llama, capsys):
    def compilation(*flags):
        assert main(["config", tiny_llama, "--json", *flags]) == 0
        config = json.loads(capsys.readouterr().out)["compilation_config"]
        return config["custom_passes"], config["pass_config"]["fuse_silu_mul"]

    added = "example_plugin.passes:ExpandSilu"
    assert compilation() == ([], True)
    assert compilation("--expand-silu") == ([added], False)
    mine = ["-cc.custom_passes=mine:Pass", "-cc.pass_config.fuse_silu_mul=true"]
    assert compilation("--expand-silu", *mine) == (["mine:Pass", added], True)


def test_the_variable_picks_the_plugins(example, monkeypatch):
    monkeypatch.setenv("COMPILED_LLM_PLUGINS", "")
    with pytest.raises(ValueError, match="unknown option 'expand_silu'"):
        EngineArgs(expand_silu=True)
    monkeypatch.setenv("COMPILED_LLM_PLUGINS", "exampel")
    with pytest.raises(ValueError, match="did you mean 'example'"):
        EngineArgs()


def test_a_pass_for_every_engine_that_runs_passes(install, tmp_path, tiny_llama):
    (tmp_path / "always_plugin.py").write_text("def register(plugin): plugin.add_pass('mine:Pass')")
    install({"always": "always_plugin:register"})
    configs = [EngineArgs(tiny_llama, O=level).create_engine_config() for level in (0, 1, 2)]
    assert [config.compilation_config.custom_passes for config in configs] == [
        [],
        ["mine:Pass"],
        ["mine:Pass"],
    ]


def test_a_broken_plugin_is_named(install):
    install({"broken": "no_such_module:register"})
    with pytest.raises(ValueError, match=r"plugin broken failed to load \(ModuleNotFoundError"):
        EngineArgs()

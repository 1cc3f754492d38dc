import argparse
import json
import pickle
import re
from pathlib import Path
from unittest.mock import Mock, call

import pytest

from compilation.report import CompileReport
from compiled_llm import EngineArgs, SamplingParams, executor
from compiled_llm.cli import compile as compile_command
from compiled_llm.config.engine import SpeculativeConfig
from compiled_llm.config.parser import Parser
from compiled_llm.speculation import draft_config, startup
from compiled_llm.speculation.draft_config import target_and_draft
from compiled_llm.speculation.runner import RunnerWithDraft
from model_executor.control import Sleep, UpdateWeights, WakeUp
from tests.support import zoo
from tests.support.checkpoints import edited_copy
from tests.support.engines import runner_of

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}


def resolved(model, speculative_config, **options):
    args = EngineArgs(model, device="cpu", speculative_config=speculative_config, **options)
    return args, args.create_engine_config()


def test_every_spelling_gives_the_same_config(tiny_llama, tmp_path):
    def from_flags(*flags):
        parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
        namespace = parser.parse_args(["--model", tiny_llama, "--device", "cpu", *flags])
        return EngineArgs.from_cli_args(namespace).create_engine_config()

    file = tmp_path / "engine.yaml"
    file.write_text("speculative-config:\n  method: ngram\n  num-speculative-tokens: 9\n")
    rest = ["-sc.num_speculative_tokens=4", "--speculative-config.prompt-lookup-max", "3"]
    spellings = (
        NGRAM,
        json.dumps(NGRAM),
        SpeculativeConfig(**NGRAM),
        NGRAM | {"method": None, "model": "ngram"},
    )
    configs = [
        *(resolved(tiny_llama, each)[1] for each in spellings),
        from_flags("--speculative-config", json.dumps(NGRAM)),
        from_flags("-sc", '{"method": "ngram", "num_speculative_tokens": 9}', *rest),
        from_flags("--config", str(file), *rest),
    ]
    assert all(config == configs[0] for config in configs)
    assert pickle.loads(pickle.dumps(configs[0])) == configs[0]
    assert configs[0].to_dict()["speculative_config"].items() >= (NGRAM | {"prompt_lookup_min": 2}).items()
    assert from_flags().speculative_config is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "eagle"}, "method must be one of ngram, draft_model; got 'eagle'"),
        ({"method": "draft_model"}, 'a draft as {"model"'),
        ({}, 'needs {"method": "ngram"}'),
        ("ngram", "must be a JSON object"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean 'num_speculative_tokens'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "must be at least 1"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at most prompt_lookup_max"),
        ({"method": "ngram", "model": "small"}, "model is for the method draft_model, not ngram"),
        ({"model": "small", "prompt_lookup_max": 3}, "is for the method ngram"),
        ({"model": "small", "draft_tensor_parallel_size": 2}, "must be 1"),
        ({"model": "./absent"}, "is not a folder"),
    ],
)
def test_bad_keys_are_refused(make_llm, keys, message):
    with pytest.raises(ValueError, match=message):
        make_llm(keys)


def test_a_draft_with_another_vocabulary_is_refused(make_llm, tiny_llama, tmp_path):
    path = Path(edited_copy(tiny_llama, tmp_path / "swapped"), "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"a": 65, "b": 64}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="only one of them has 'a' as the id 64"):
        make_llm({"model": str(path.parent)})


def test_async_scheduling_is_turned_off_aloud(make_llm, caplog):
    llm = make_llm(NGRAM, async_scheduling=True)
    assert not llm.config.scheduler_config.async_scheduling and not llm.runner.overlaps
    assert "async_scheduling is off" in caplog.text


def test_the_rows_of_drafts_have_graphs_when_max_num_seqs_is_one(tiny_llama):
    config = startup.adapt_config(*resolved(tiny_llama, NGRAM, max_num_seqs=1))
    assert (config.scheduler_config.max_num_seqs, config.runner_config().max_num_seqs) == (1, 5)
    assert config.compilation_config.cudagraph_capture_sizes == [1, 2, 3, 4, 5]
    chosen = startup.adapt_config(*resolved(tiny_llama, NGRAM, max_num_seqs=1, cudagraph_capture_sizes=[1]))
    assert chosen.compilation_config.cudagraph_capture_sizes == [1]


def test_the_draft_takes_the_engines_options_but_not_the_targets(tiny_llama, tmp_path):
    folder = edited_copy(tiny_llama, tmp_path / "draft", lambda values: values | {"num_hidden_layers": 1})
    options = {"quantization": "int8", "enable_lora": True, "logprobs_mode": "raw_logits", "dtype": "float32"}
    target, draft = target_and_draft(
        *resolved(
            tiny_llama, {"model": folder}, kv_cache_memory_bytes=400_000, debug_dump_path=tmp_path, **options
        )
    )
    model = draft.model_config
    assert (model.model, model.dtype, model.quantization) == (folder, "float32", None)
    assert model.logprobs_mode == "raw_logprobs" and not draft.lora_config.enable_lora
    assert draft.speculative_config is None
    assert draft.compilation_config.debug_dump_path == str(tmp_path / "draft")
    assert [each.cache_config.kv_cache_memory_bytes for each in (target, draft)] == [300_000, 100_000]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return zoo.checkpoints(tmp_path_factory)


@pytest.mark.parametrize(
    ("target", "draft", "blocks"), [("lfm2", "mamba2", None), ("lfm2", "mamba2", 8), ("llama", "llama", None)]
)
def test_the_bytes_that_a_refusal_names_are_the_least_for_both_models(checkpoint, target, draft, blocks):
    def start(size):
        options = {"num_gpu_blocks_override": blocks, "speculative_config": {"model": checkpoint(draft)}}
        return zoo.start(checkpoint(target), kv_cache_memory_bytes=size, **options)

    with pytest.raises(ValueError, match=r"kv_cache_memory_bytes=10 is too little.*draft model") as refusal:
        start(10)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match=f"at least {least}"):
        start(least - 1)
    with start(least) as llm:
        (output,) = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 4


def test_a_recurrent_draft_gets_one_slot_however_small_its_share(checkpoint, monkeypatch):
    monkeypatch.setattr(draft_config, "host_memory_available", lambda: 100)
    options = {"num_gpu_blocks_override": None, "speculative_config": {"model": checkpoint("mamba2")}}
    with zoo.start(checkpoint("lfm2"), **options) as llm:
        assert [pool.num_blocks for pool in runner_of(llm).draft.pools] == [1]


def test_the_bytes_have_an_effect_on_slots_though_the_blocks_are_set(checkpoint, caplog):
    resolved(checkpoint("lfm2"), None, kv_cache_memory_bytes="1M", num_gpu_blocks_override=8)
    assert "has no effect" not in caplog.text


def test_on_a_gpu_the_target_gets_what_the_draft_leaves(tiny_llama, draft_folder, monkeypatch):
    target, draft = target_and_draft(
        *resolved(tiny_llama, {"model": draft_folder}, gpu_memory_utilization=0.9)
    )
    object.__setattr__(target.device_config, "device", "cuda")
    started = []
    monkeypatch.setattr(startup, "gpu_memory", lambda: (950 - 200 * len(started), 1000))
    startup._start_both(target, draft, lambda config: started.append(config) or Mock())
    assert started[0] is draft
    assert started[1].cache_config.gpu_memory_utilization == pytest.approx(0.7)


def test_the_draft_is_closed_if_the_target_fails_to_start(tiny_llama, draft_folder):
    configs, draft = target_and_draft(*resolved(tiny_llama, {"model": draft_folder})), Mock()
    with pytest.raises(ValueError, match="no memory"):
        startup._start_both(*configs, Mock(side_effect=[draft, ValueError("no memory")]))
    assert draft.mock_calls == [call.close()]


def test_the_draft_sleeps_with_its_weights_and_takes_no_update():
    target, draft = Mock(), Mock()
    runner = RunnerWithDraft(target, draft)
    commands = [Sleep(2), WakeUp(frozenset()), UpdateWeights({})]
    assert all(runner.control(command) is target.control.return_value for command in commands)
    runner.close()
    assert target.mock_calls == [*map(call.control, commands), call.close()]
    assert draft.mock_calls == [call.control(Sleep(1)), call.control(commands[1]), call.close()]


def test_the_compile_command_compiles_both_models(tiny_llama, draft_folder, monkeypatch, capsys):
    start_runner = Mock(return_value=Mock(control=lambda _: CompileReport(cache_stored=True)))
    monkeypatch.setattr(executor, "start_runner", start_runner)
    parser = Parser()
    compile_command.add_arguments(parser)
    compile_command.run(parser.parse_strictly([tiny_llama, "--device", "cpu", f"-sc.model={draft_folder}"]))
    assert [each.args[0].model_config.model for each in start_runner.call_args_list] == [
        draft_folder,
        tiny_llama,
    ]
    assert capsys.readouterr().out.startswith("Draft model: Compiled")

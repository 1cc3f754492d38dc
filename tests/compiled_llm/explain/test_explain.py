import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from compiled_llm import CompiledLLM
from compiled_llm.cli.main import main
from compiled_llm.explain import machine
from compiled_llm.explain.costs import Cost, StepShape, op_cost
from compiled_llm.explain.ordinary_start import time_ordinary_start
from compiled_llm.explain.privacy import without_folders
from compiled_llm.explain.profile import CudaTimer
from tests.support.checkpoints import TINY


@pytest.mark.compiles
def test_the_summary_has_matches_and_near_misses(explained):
    lines = [" ".join(line.split()) for line in explained.summary.splitlines()]
    assert "pieces 4, of which 3 are distinct" in lines
    assert "fuse_add_rms_norm 6 matches" in lines
    assert lines[lines.index("fuse_gelu_mul 0 matches") + 1] == "the model has no GELU: it uses silu"
    assert lines[lines.index("fuse_lora_matmul 0 matches") + 1] == "LoRA is off"
    assert lines[lines.index("fuse_rms_norm 1 match") + 1] == "fuse_lora_matmul 0 matches"
    assert lines[-1] == f"Open {explained.folder / 'index.html'}"


@pytest.mark.compiles
def test_the_dump_is_whole_and_holds_no_secret(explained):
    files = {path.name: path.read_text() for path in explained.folder.iterdir()}
    for stage in ("transformed_bytecode", "traced_graph", "piece_2_before_fuse_silu_mul", "split_graph"):
        assert any(stage in name for name in explained.report["files"])
    assert json.loads(files["000_engine_config.json"])["model_config"]["hf_token"] == "***"
    assert not any("hf_secret" in text for text in files.values())
    assert files["notes.txt"] == "mine"


@pytest.mark.compiles
def test_what_is_shared_names_no_folder_of_this_machine(explained, cache_root):
    for name in ("index.html", "report.json"):
        text = (explained.folder / name).read_text()
        for folder in (explained.folder, cache_root.parent, sys.prefix, Path(__file__).parents[3]):
            assert f"{folder}/" not in text and f'{folder}"' not in text
    assert explained.report["config"]["compilation_config"]["cache_dir"] == "…/compile-cache"


def test_paths_are_cut_to_their_last_name_and_other_text_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "ann"))
    model = f"{home}/Ann's models/tiny"
    cut = {
        f"{model} is gone": "…/tiny is gone",
        f"# kernel path: {tmp_path}/torchinductor_ann/ab/cd.py": "# kernel path: …/cd.py",
        f"differs in source ({home}/code/passes.py there)": "differs in source (…/passes.py there)",
        str(home): "~",
    }
    stays = ["a / b // c", "x/tmp/y", "#include <torch/csrc/cpp_prefix.h>", "org/name", "/v1/models"]
    report = without_folders({"config": {"model": model}, "cut": list(cut), "stays": stays})
    assert report == {"config": {"model": "…/tiny"}, "cut": list(cut.values()), "stays": stays}


@pytest.mark.compiles
def test_an_ordinary_start_is_timed_apart_from_the_dumps(explained):
    ordinary = explained.report["ordinary_start"]
    assert ordinary["cache_hit"] and not explained.report["cache_hit"]
    assert {"dump", "trace"} <= explained.report["startup_seconds"].keys() - ordinary["seconds"].keys()


def test_an_ordinary_start_that_fails_is_a_warning(caplog):
    assert time_ordinary_start("no config") is None
    assert "so the report lacks it. AttributeError" in caplog.text


@pytest.mark.compiles
def test_a_matmul_that_only_gains_an_argument_counts_as_rewritten(explained):
    stage = next(each for each in explained.report["stages"] if each.get("name") == "drop_unsampled_rows")
    added = [node["fused"] for piece in stage["pieces"] for node in piece["nodes"] if node.get("added")]
    assert added == [" +needed +residual", " +needed +norm +silu", " +needed +residual"]


@pytest.mark.compiles
@pytest.mark.parametrize(("name", "tokens"), [("prefill", 93), ("decode", 1)])
def test_the_profile_names_and_counts_each_kernel(explained, name, tokens):
    kernels = {row["name"]: row for row in explained.report["profile"][name]["kernels"]}
    layers, hidden, inner = TINY["num_hidden_layers"], TINY["hidden_size"], TINY["intermediate_size"]
    gated, last = (
        kernels[f"compiled_llm.fused_linear.cpu {hidden}x{2 * inner} {work} +silu"]
        for work in ("+norm", "+needed +norm")
    )
    assert gated["calls"] + 1 == kernels["compiled_llm.paged_attention.cpu"]["calls"] == layers
    assert gated["flops"] == (layers - 1) * tokens * 4 * hidden * inner
    assert (last["calls"], last["flops"]) == (1, 4 * hidden * inner)
    assert gated["bytes"] // (layers - 1) - last["bytes"] == (tokens - 1) * 4 * hidden
    assert kernels[f"compiled_llm.fused_linear.cpu {inner}x{hidden} +residual"]["calls"] == layers - 1
    assert any(name.startswith("cpp_fused") for name in kernels)


@pytest.mark.compiles
def test_the_inputs_of_a_step_have_their_names(explained):
    nodes = [node for piece in explained.report["stages"][-1]["pieces"] for node in piece["nodes"]]
    values = {node["op"]: node["value"] for node in nodes if node.get("role") == "argument"}
    assert values.keys() == {
        *("token_ids", "positions", "query_starts", "seq_lens"),
        *("slots_0", "block_tables_0", "key_cache", "value_cache"),
    }
    assert (values["slots_0"], values["seq_lens"]) == ("int64[tokens]", "int32[sequences]")
    assert explained.report["left_out"] == []


@pytest.mark.compiles
def test_a_pass_that_fused_most_norms_says_why_it_left_the_last(explained):
    stage = next(each for each in explained.report["stages"] if each.get("name") == "fuse_norm_matmul")
    assert stage["matches"] and "the last norm feeds the model's head" in stage["near_misses"][0]["reason"]


@pytest.mark.compiles
def test_buckets_have_their_padding(explained):
    assert {"kind": "full_decode", "size": 8, "from": 5, "most_padding": 3} in explained.report["buckets"]


def test_load_that_meets_every_round_does_not_lower_the_bandwidth(monkeypatch):
    """A part of the buffer takes a second, but every third call is held up."""
    times = itertools.cycle([1, 1, 50])
    monkeypatch.setattr(machine, "_seconds", lambda *_: next(times))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "ones", torch.empty)
    assert machine.read_bandwidth("cpu", brief=True) == 8 << 20


@pytest.mark.slow
def test_speculation_and_adapters_are_said_to_be_left_out(other_runs):
    summary = other_runs("speculation and LoRA").summary
    assert "Speculation is left out" in summary and "use no LoRA adapter" in summary


def test_attention_costs_only_the_keys_in_its_window():
    query, cache = torch.empty(2, 4, 8), torch.empty(100, 16, 2, 8, dtype=torch.float16)
    arguments = [query, cache, cache, None, None, None, query, 1.0, 5, 0.0]
    cost = op_cost("compiled_llm::paged_attention", arguments, [], StepShape(tokens=2, context=50))
    assert cost == Cost(bytes=2 * 256 + 2 * 6 * 32, flops=4 * 10 * 32)


def test_attention_costs_only_its_chunk_and_experts_only_those_picked():
    query, out, keys, values = (
        torch.empty(2, 4, 8),
        torch.empty(2, 4, 2),
        *torch.empty(9, 16, 1, 10).split(8, 3),
    )
    arguments = [query, keys, values, None, None, None, out, 1.0, 0, 0.0, 48]
    cost = op_cost("compiled_llm::paged_attention", arguments, [], StepShape(tokens=2, context=50))
    assert cost == Cost(bytes=256 + 64 + 4 * 40, flops=2 * (3 + 4) * 40)
    x, ids, weight, out = torch.empty(1, 1, 8), torch.empty(1, 2), torch.empty(5, 3, 8), torch.empty(1, 2, 3)
    cost = op_cost("compiled_llm::routed_linear", [x, ids, weight, 3], [x, ids, weight, out], StepShape(1, 0))
    assert cost == Cost(bytes=2 * 96 + 32 + 24, flops=2 * 2 * 24)


def test_gpu_time_counts_once_for_each_op_and_generated_kernel():
    def event(name, device, microseconds):
        kind = getattr(torch.autograd.DeviceType, device)
        return SimpleNamespace(name=name, device_type=kind, device_time_total=microseconds)

    square = torch.ones(2, 2)
    with CudaTimer(StepShape(2, 0)) as timer:
        square @ square
    labelled = [event("explain: aten.mm", device, 3e6) for device in ("CPU", "CUDA")]
    generated = [event("triton_poi_0", device, 1e6) for device in ("CPU", "CUDA")]
    timer.add_events([*labelled, event("gemm", "CUDA", 3e6), *generated])
    calls = [(call.name, call.seconds, call.cost and call.cost.flops) for call in timer.calls]
    assert calls == [("aten.mm", 3, 16), ("triton_poi_0", 1, None)]


def test_an_unwritable_folder_fails_before_the_model_is_loaded(tiny_llama, monkeypatch, capsys):
    monkeypatch.delattr("model_executor.runner.startup.build_runner")
    with pytest.raises(ValueError, match="Cannot write to debug_dump_path /dev/null/dump"):
        CompiledLLM(tiny_llama, debug_dump_path="/dev/null/dump")
    for command, flag in [("explain", "--output"), ("compile", "--debug-dump-path")]:
        assert main([command, tiny_llama, flag, "/dev/null/dump"]) == 2
        assert "Cannot write" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "name", "reason"),
    [
        ("bert", "fuse_add_rms_norm", "the model has LayerNorm, not RMSNorm"),
        ("bert", "fuse_rope_kvcache", "the model has no KV cache to write to"),
        ("bert", "fuse_norm_matmul", "the norm's result is also a residual, so it must be stored"),
        ("mamba2", "fuse_silu_mul", "the SiLU and the value that it gates are not two halves of one result"),
        ("granite", "fuse_residual_matmul", "another op lies between the matmul and the add"),
    ],
)
def test_a_pass_with_no_match_gives_the_models_reason(other_runs, run, name, reason):
    stage = next(each for each in other_runs(run).report["stages"] if each.get("name") == name)
    assert (stage["matches"], stage["near_misses"][0]["reason"]) == (0, reason)

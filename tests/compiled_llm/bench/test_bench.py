import functools
import json
import math
import os
import random
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from compiled_llm.bench import compare, contenders, limits, scoring, tiers
from compiled_llm.bench.alternation import alternate, time_rounds
from compiled_llm.bench.compare import standings
from compiled_llm.bench.options import ThroughputOptions
from compiled_llm.bench.throughput import draw_requests
from compiled_llm.bench.workloads import Request
from compiled_llm.cli.main import main
from model_executor.transfer.folder import FolderConnector
from tests.support.compressed_checkpoints import group, save_compressed
from tests.support.engines import runner_of, start
from tests.support.marks import slow
from tests.support.oracle import generate, mean_kl, transformers_model

TEXT = "The quick brown fox jumps over the lazy dog, and the dog sleeps on. " * 2


def bench(capsys, *words):
    assert main(["bench", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_contenders_alternate_on_fresh_prompts_and_are_compared_round_by_round():
    calls = []

    def contender(name, seconds):
        def run(requests):
            calls.append((name, requests))
            return seconds.pop(0)

        return run

    field = {"a": contender("a", [9, 1, 2, 4]), "b": contender("b", [9, 3, 4, 4]), "c": lambda _: None}
    first, second = alternate(field, ["single"], rounds=3, vocab_size=100)
    assert "".join(name for name, _ in calls[2:]) == "abbaab"
    assert calls[2][1] == calls[3][1] != calls[4][1]
    assert (first.seconds, second.seconds) == (2, 4)
    assert (second.ratio, second.ratio_low, second.ratio_high) == (2, 1, 3)


def test_a_workload_that_is_named_twice_has_one_peak_for_each_round():
    peaks = []
    times = time_rounds({"a": len}, ["single", "single", "batch"], 2, 100, lambda: peaks.append(1))
    assert len(peaks) == sum(len(each["a"]) for each in times.values()) == 4


@pytest.mark.compiles
def test_compare_reports_the_lead_and_the_limit_and_draws_them(tiny_llama, tmp_path, capsys):
    flags = ["--levels", 0, "--peers", "transformers", "--workloads", "single", "--rounds", 1]
    result = bench(capsys, "compare", tiny_llama, *flags, "--bare-loops", "--plot", tmp_path / "one.svg")
    ours, theirs, loops = result["rows"]
    assert (ours["contender"], theirs["contender"]) == ("compiled-llm -O0", "Transformers")
    standing, control = result["standings"]
    assert (control["contender"], control["peer"]) == ("bare loops", None)
    least = standing["share_of_limit"] * ours["seconds"]
    assert control["share_of_limit"] == pytest.approx(least / loops["seconds"])
    assert standing["speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    assert standing["share_of_limit"] > 0 and standing["share_by_round"] > 0

    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, model in zip(files, ["org/first", "<b>$second$"], strict=True):
        file.write_text(json.dumps(result | {"model": model}))
    assert main(["bench", "plot", *map(str, files), "-o", str(tmp_path / "two.svg")]) == 0
    one, two = (
        set(ElementTree.parse(tmp_path / name).getroot().itertext()) for name in ("one.svg", "two.svg")
    )
    assert f"{standing['speedup']:.2f}" in one
    assert {"first -O0", "<b>$second$ -O0"} <= two


def test_the_lead_is_over_the_faster_peer_round_by_round():
    times = {"ours": [1, 2, 4], "slow": [1, 9, 9], "fast": [3, 4, 4]}
    (row,) = standings("single", times, ["ours"], 0.5, [0.5, 1.5, 3.6])
    assert (row.peer, row.speedup, row.speedup_low, row.speedup_high) == ("fast", 2, 1, 3)
    assert (row.share_of_limit, row.share_by_round) == (0.25, 0.75)
    assert standings("mixed", {"ours": [1]}, ["ours"], None)[0].peer is None


def test_the_limit_counts_the_weights_of_each_step_and_the_arithmetic_of_each_token(tiny_llama):
    with start(tiny_llama, optimization_level=0) as llm:
        costs = limits.ModelCosts(runner_of(llm).model)
    weights = 3 * 72 * (2 * 144 + 2 * 48 + 3 * 106) + 301 * 72
    # The second token's step reads an fp32 key and value of 2 heads at 2 positions, in 3 layers.
    cache, pair_flops = 3 * 2 * (2 * 2 * 24 * 4), 4 * 6 * 24
    assert limits.least_seconds(costs, [(1, 2)] * 5, limits.Work(1, math.inf)) == 2 * 2 * weights + 5 * cache
    flops = 2 * 2 * weights + (2 + 3 * 2) * pair_flops
    assert limits.least_seconds(costs, [(1, 2)] * 5, limits.Work(math.inf, 1)) == 5 * flops


@pytest.mark.compiles
def test_levels_are_held_to_the_strictest_limit_in_any_order(tiny_llama):
    with (
        start(tiny_llama, optimization_level=0) as wide,
        start(tiny_llama, optimization_level=0, quantization="int8") as narrow,
    ):
        least, most = (limits.ModelCosts(runner_of(llm).model).step_bytes for llm in (narrow, wide))
        assert least < most
        for engines in ([wide, narrow], [narrow, wide]):
            assert compare._limits(engines)[0].step_bytes == least


def test_the_bare_loops_do_the_whole_workload_at_the_rate_they_keep_up(tiny_llama, monkeypatch):
    now, patterns = [0.0], []

    def read_memory(_, size, threads, *pattern):
        patterns.append(pattern)
        # One pattern is the fastest, and the machine slows to half once it has been measured.
        now[0] += size.value / (200 if pattern == (4, 512) else 100) * (2 if len(patterns) > 15 else 1)
        return size.value

    def multiply_and_add(*_):
        now[0] += 1
        return 10**9

    library = SimpleNamespace(read_memory=read_memory, multiply_and_add=multiply_and_add)
    with start(tiny_llama, optimization_level=0) as llm:
        costs = limits.ModelCosts(runner_of(llm).model)
    monkeypatch.setattr(limits, "load_library", lambda *_, **__: library)
    monkeypatch.setattr(limits, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    meter = limits.PeakMeter("cpu", costs, None)
    meter.measure()
    least = limits.least_seconds(costs, [(1, 9)], meter.peak)
    assert meter.bare_seconds([(1, 9)]) == pytest.approx(2 * least)
    assert patterns[15:] == [(4, 512)] * math.ceil(least * 200 / costs.step_bytes)


def test_llama_cpp_tries_both_attention_settings_only_in_a_workloads_first_round(tmp_path, monkeypatch):
    settings = []

    def output(command):
        settings.append(command[-1])
        return '{"t": 1.5}' if command[-1] == "off" else '{"t": 2.5}'

    monkeypatch.setattr(contenders, "checked_output", output)
    run = contenders.llama_cpp(tmp_path, tmp_path / "model.gguf", 2)
    assert [run([Request([1] * prompt, 2)]) for prompt in (3, 3, 4)] == [1.5] * 3
    assert settings == ["on", "off", "off", "on", "off"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot pin a process")
def test_the_busy_process_is_pinned_and_lasts_for_one_turn(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    cores = contenders.beside_a_busy_core(lambda _: len(os.sched_getaffinity(started[-1].pid)))([])
    assert cores == 1
    assert started[-1].poll() is not None


@pytest.mark.slow
def test_levels_skips_a_pass_that_matches_nothing(tiny_llama, capsys):
    variants = ["no_graphs", "no_fuse_gelu_mul", "sampling", "busy_core"]
    result = bench(
        capsys, "levels", tiny_llama, "--variants", *variants, "--workloads", "single", "--rounds", 1
    )
    assert [row["contender"] for row in result["rows"]] == ["O2", "no_graphs", "sampling", "busy_core"]
    assert result["skipped"] == ["no_fuse_gelu_mul"]


def test_latency_times_the_runs_after_the_warm_up(tiny_llama, tmp_path, capsys):
    flags = [
        "--input-len",
        3,
        "--output-len",
        2,
        "--batch-size",
        2,
        "--num-iters-warmup",
        1,
        "--num-iters",
        3,
    ]
    result = bench(capsys, "latency", tiny_llama, "-O0", *flags, "--output-json", tmp_path / "saved.json")
    assert len(result["latencies"]) == 3
    assert result["percentiles"]["50"] == sorted(result["latencies"])[1]
    assert json.loads((tmp_path / "saved.json").read_text()) == result


def test_throughput_counts_prompts_once_and_every_output(tiny_llama, capsys):
    flags = ["--num-prompts", 3, "--input-len", 5, "--prefix-len", 2, "--output-len", 2, "--n", 2]
    assert main(["bench", "throughput", tiny_llama, "-O0", *map(str, flags)]) == 0
    table = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert table["total_num_tokens"] == str(3 * (2 + 5 + 2 * 2))


def test_tiers_times_a_miss_and_a_hit_and_leaves_no_blocks(tiny_llama, tmp_path, capsys):
    flags = ["-O0", "--input-len", "260", "--rounds", "2", "--json", "--kv-offloading-dir", str(tmp_path)]
    assert main(["bench", "tiers", tiny_llama, *flags]) == 0
    names = [row["contender"] for row in json.loads(capsys.readouterr().out)["rows"]]
    assert names[:4] == ["no folder", "miss", "miss, until all is stored", "hit, files in memory"]
    assert not any(tmp_path.iterdir())


def test_tiers_times_a_miss_in_turns_and_waits_for_its_stores(tiny_llama, tmp_path, monkeypatch, capsys):
    stored, facts_of = [], tiers.facts_of

    def count_files_first(*arguments, **options):
        stored.extend(path for path in tmp_path.glob("*/*/*") if path.stat().st_size > 1000)
        return facts_of(*arguments, **options)

    monkeypatch.setattr(tiers, "facts_of", count_files_first)
    flags = ["-O0", "--input-len", "260", "--turn-len", "100", "--rounds", "1", "--json"]
    assert main(["bench", "tiers", tiny_llama, *flags, "--kv-offloading-dir", str(tmp_path)]) == 0
    assert [row["contender"] for row in json.loads(capsys.readouterr().out)["rows"]] == ["no folder", "miss"]
    assert len(stored) >= 260 // 16 and not list(tmp_path.iterdir())


def test_tiers_does_not_time_part_of_a_hit(tiny_llama, monkeypatch, capsys):
    def find_ten(self, keys, size, load=FolderConnector.load):
        return [each if index < 10 else None for index, each in enumerate(load(self, keys, size))]

    monkeypatch.setattr(FolderConnector, "load", find_ten)
    assert main(["bench", "tiers", tiny_llama, "-O0", "--input-len", "260", "--rounds", "1"]) == 2
    assert "100 tokens were not in the folder" in capsys.readouterr().err


def test_throughput_varies_lengths_after_a_shared_prefix():
    load = ThroughputOptions(
        num_prompts=200, random_input_len=10, random_prefix_len=4, random_range_ratio=0.2
    )
    requests = draw_requests(load, 1000, random.Random(0))
    assert {len(request.prompt) for request in requests} == set(range(12, 17))
    assert len({tuple(request.prompt[:4]) for request in requests}) == 1


@pytest.mark.parametrize("level", ["-O0", slow("-O2")])
def test_quality_agrees_with_transformers_and_shows_the_loss(tiny_llama, tmp_path, capsys, level):
    (tmp_path / "text.txt").write_text(TEXT)
    (file := tmp_path / "engine.yaml").write_text("quantization: int4\ndtype: float32")
    engine = [level, "--no-quantize-activations", "--config", file, "--max-num-batched-tokens", 13]
    result = bench(capsys, "quality", tiny_llama, *engine, "--text", tmp_path / "text.txt", "--window", 40)
    plain, quantized = result["rows"]

    with start(tiny_llama, optimization_level=0, quantization="int4", quantize_activations=False) as llm:
        windows = torch.tensor(llm.get_tokenizer().encode(TEXT)[:120]).view(3, 40)
        theirs = (
            transformers_model(tiny_llama)(windows).logits[:, 20:-1].detach().log_softmax(-1).flatten(0, 1)
        )
        prompts = [window[:end].tolist() for window in windows for end in range(21, 40)]
        ours = torch.cat([each.logprobs for each in generate(llm, prompts, max_tokens=1)])
    targets = windows[:, 21:].reshape(-1, 1)
    assert result["scored_tokens"] == len(targets)
    assert plain["perplexity"] == pytest.approx(theirs.gather(1, targets).mean().neg().exp().item(), rel=1e-4)
    assert quantized["perplexity"] == pytest.approx(
        ours.gather(1, targets).mean().neg().exp().item(), rel=1e-2
    )
    assert quantized["mean_kl"] == pytest.approx(mean_kl([theirs], [ours]), rel=0.05)
    agreement = (theirs.argmax(1) == ours.argmax(1)).float().mean().item()
    assert quantized["top1_agreement"] == pytest.approx(agreement, abs=1.5 / len(targets))


def test_quality_compares_a_quantized_checkpoint_with_the_model_that_is_named(tiny_llama, tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    model = save_compressed(tiny_llama, tmp_path / "model", {"a": group(num_bits=8, strategy="channel")})
    (tmp_path / "text.txt").write_text(TEXT)
    words = ["quality", model, "-O0", "--text", str(tmp_path / "text.txt"), "--window", "40"]
    assert main(["bench", *words]) == 2
    assert "--reference-model" in capsys.readouterr().err
    _, quantized = bench(capsys, *words, "--reference-model", tiny_llama)["rows"]
    assert 0 < quantized["mean_kl"] < 0.01


def test_each_window_begins_with_the_start_token_of_a_model_that_has_one():
    class Tokenizer:
        def encode(self, text, add_special_tokens=True):
            return [0] * add_special_tokens + list(text.encode())

    assert scoring.cut_windows(Tokenizer(), "abcdefg", 3) == [[0, *b"ab"], [0, *b"de"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quality MODEL", "--text"),
        ("quality MODEL --text FOLDER/absent.txt", "cannot read"),
        ("quality MODEL --text FILE --window 256", "fewer than 256 tokens"),
        (
            "quality MODEL --text FILE --llama-cpp Q4_0 --peers-dir FOLDER",
            "llama-perplexity is not installed",
        ),
        ("latency MODEL -O0 --input-len 380", "max_model_len is 384"),
        ("throughput MODEL --output-json FOLDER", "cannot write"),
        ("compare MODEL --peers transformers --plot FOLDER/absent/a.svg", "cannot write a plot"),
        ("plot FILE -o FOLDER/a.svg", "is not the output of"),
    ],
)
def test_a_mistake_is_named(tiny_llama, tmp_path, capsys, words, message):
    (file := tmp_path / "text.txt").write_text(TEXT)
    for name, value in {"MODEL": tiny_llama, "FILE": file, "FOLDER": tmp_path}.items():
        words = words.replace(name, str(value))
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_missing_peers_are_named_with_the_remedy(tiny_llama, tmp_path, capsys):
    assert main(["bench", "compare", tiny_llama, "--peers-dir", str(tmp_path)]) == 2
    assert "python -m compiled_llm.bench.peers" in capsys.readouterr().err


@pytest.mark.slow
def test_stages_take_turns_with_one_engine(tiny_llama, capsys, monkeypatch, request):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    result = bench(capsys, "stages", tiny_llama, "-O0", "--device=cpu", "--workloads=single", "--rounds=1")
    assert [row["contender"] for row in result["rows"]] == ["2_stages", "1_stage"]
    assert [len(row["cpu"]) for row in result["work"]] == [2, 1]
    assert sum(result["weight_bytes_by_rank"]) == result["weight_bytes_of_one_stage"]

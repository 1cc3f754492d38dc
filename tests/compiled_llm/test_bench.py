import json

import pytest

from compiled_llm.bench.alternation import alternate
from compiled_llm.cli.main import main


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


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["compare", "-O0", "--peers", "transformers"], ["compiled-llm", "Transformers"]),
        pytest.param(
            ["levels", "--variants", "no_graphs", "sampling"],
            ["O2", "no_graphs", "sampling"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_benchmark_reports_each_contender(tiny_llama, capsys, words, names):
    assert (
        main(["bench", words[0], tiny_llama, *words[1:], "--workloads", "single", "--rounds", "1", "--json"])
        == 0
    )
    assert [row["contender"] for row in json.loads(capsys.readouterr().out)["rows"]] == names


def test_missing_peers_are_named_with_the_remedy(tiny_llama, tmp_path, capsys):
    assert main(["bench", "compare", tiny_llama, "--peers-dir", str(tmp_path)]) == 2
    assert "python -m compiled_llm.bench.peers" in capsys.readouterr().err


@pytest.mark.slow
def test_the_gpu_benchmark_runs_through_on_a_small_model(capsys):
    from tests.gpu import benchmark

    small = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    benchmark.main({"small": {**benchmark.MODELS["Qwen3-0.6B"], **small}}, "cpu")
    assert capsys.readouterr().out.count("%") == len(benchmark.ENGINES) + 1

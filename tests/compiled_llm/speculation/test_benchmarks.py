import json

import pytest

from compiled_llm.cli.main import main
from compiled_llm.explain import machine


@pytest.fixture(autouse=True)
def unmeasured_machine(monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda device: {"device": device})


def report(benchmark, capsys, *flags):
    assert main(["bench", benchmark, *flags, "-O0", "--device", "cpu", "--rounds", "1"]) == 0
    return capsys.readouterr().out


def test_speculation_is_compared_with_none(tiny_llama, fixed_costs, capsys):
    flags = [
        tiny_llama,
        "--workloads",
        "chat",
        "--num-prompts",
        "1",
        "--output-len",
        "12",
        "--dtype",
        "float32",
    ]
    (row,) = json.loads(report("speculation", capsys, *flags, f"-sc.model={tiny_llama}", "--json"))["rows"]
    assert row["ratio"] == pytest.approx(row["seconds_off"] / row["seconds_on"])
    assert row["same_output"] and row["acceptance_rate"] == 1
    assert "'method': 'ngram'" in report("speculation", capsys, *flags)


def test_the_parts_of_host_work_add_up(tiny_llama, capsys):
    flags = [tiny_llama, "--batch-sizes", "2", "--decode-steps", "1", "--waiting", "0", "9"]
    result = json.loads(report("host", capsys, *flags, "--json"))
    (row,) = result["steps"]
    parts = [row[name] for name in ("schedule", "inputs", "sample", "update", "detokenize", "other")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(row["host"])
    assert [each["waiting"] for each in result["adding"]] == [0, 9]
    assert "microseconds to add a request" in report("host", capsys, *flags)

"""The training example and the benchmark, on a tiny model."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from compiled_llm.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples/train_with_rollouts.py"


def test_training_raises_the_reward_of_the_engines_rollouts(tiny_llama, monkeypatch, capsys):
    flags = ["--model", tiny_llama, "-O0", "--steps", "12", "--learning-rate", "0.01"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *flags])
    runpy.run_path(str(EXAMPLE))
    rewards = list(map(float, re.findall(r"^step \d+: reward ([\d.]+)", capsys.readouterr().out, re.M)))
    assert len(rewards) == 12
    assert rewards[-1] > 3 * rewards[0] > 0


@pytest.mark.slow
def test_benchmark_reports_each_measurement(tiny_llama, capsys):
    assert main(["bench", "weights", tiny_llama, "--enforce-eager", "--rounds", "1", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert all(figures[name] > 0 for name in ("update_seconds", "four_adapters_speed", "given_back_mib"))

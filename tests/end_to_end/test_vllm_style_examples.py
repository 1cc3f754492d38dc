import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples/vllm_style"


def run(script, *flags):
    """What the script printed after each arrow."""
    result = subprocess.run([sys.executable, FOLDER / script, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line.partition(" -> ")[2] for line in result.stdout.splitlines()]


def test_engine_flags(tiny_llama):
    (text,) = run(
        "engine_flags.py", "--model", tiny_llama, "-O0", "-cc.cudagraph_mode=NONE", "--max_num_seqs", "2"
    )
    assert text.strip("'\"")


@pytest.mark.slow
def test_basic():
    assert [len(text) > 10 for text in run("basic.py")] == [True] * 3


@pytest.mark.slow
def test_chat():
    answers = run("chat.py")
    assert len(answers) == 2
    assert "Tokyo" in answers[0]


@pytest.mark.slow
def test_score_choices():
    rome, *others = map(float, run("score_choices.py"))
    assert rome > max(others)


@pytest.mark.slow
def test_shared_prefix():
    first, *later = run("shared_prefix.py")
    assert "1874" in first
    assert ["(0 tokens cached)" in answer for answer in (first, *later)] == [True, False, False]

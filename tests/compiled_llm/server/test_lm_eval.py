"""Needs the `eval` extra."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import KEY

QUESTIONS = [
    {"question": f"{a} + {b} =", "choices": [str(a + b + step) for step in (-1, 0, 1, 10)], "answer": 1}
    for a in (3, 18, 47)
    for b in (2, 9, 30, 55)
]


def evaluate(folder, backend, arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    environment |= {"HF_DATASETS_OFFLINE": "1", "OPENAI_API_KEY": KEY, "no_proxy": "127.0.0.1"}
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        backend,
        "--model_args",
        arguments,
        "--device",
        "cpu",
    ]
    command += ["--tasks", "sums", "--include_path", folder, "--batch_size", "4"]
    command += ["--log_samples", "--output_path", folder / backend]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=600)
    (results,), (samples,) = ((folder / backend).rglob(name) for name in ("results*", "samples*"))
    answers = [
        each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]
    ]
    return json.loads(results.read_text())["results"]["sums"], [float(score) for score, _ in answers]


@pytest.mark.slow
def test_lm_eval_scores_equal_those_of_its_transformers_backend(server, tiny_llama, tmp_path):
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    remote = f"model=tiny,tokenizer={tiny_llama},base_url={server.url}/v1/completions"
    scores, likelihoods = evaluate(tmp_path, "local-completions", remote)
    expected_scores, expected_likelihoods = evaluate(tmp_path, "hf", f"pretrained={tiny_llama},dtype=float32")
    assert scores == expected_scores
    assert len(likelihoods) == 4 * len(QUESTIONS)
    assert likelihoods == pytest.approx(expected_likelihoods, abs=2e-3)

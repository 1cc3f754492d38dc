import json
from types import SimpleNamespace

import pytest

from compilation.profiling import label
from compiled_llm.bench import host
from compiled_llm.cli.main import main


def test_time_counts_for_the_innermost_label_that_is_listened_to(monkeypatch):
    work = []
    monkeypatch.setattr(host, "time", SimpleNamespace(perf_counter=lambda: sum(work)))

    def step():
        work.append(1)
        with label("forward"):
            with label("inputs"):
                work.append(2)
            with label("piecewise graph 8"):
                work.append(4)
        with label("sample"):
            with label("logits"):
                work.append(8)
            work.append(16)
        work.append(32)

    seconds = host._time_step(SimpleNamespace(step=step))
    step()  # Nobody listens any more.
    assert seconds == {"other": 33, "inputs": 2, "model": 12, "sample": 16}


def test_the_gpus_host_work_is_timed_for_full_batches_and_launches_nothing(tiny_llama, monkeypatch, capsys):
    fused_draw = pytest.importorskip("model_executor.sampling.fused_draw")
    monkeypatch.setattr(fused_draw, "sample", lambda *_: pytest.fail("a kernel was launched"))
    batches, plan = [], fused_draw.FusedDraw.plan
    monkeypatch.setattr(
        fused_draw.FusedDraw,
        "plan",
        lambda self, rows, *rest: batches.append(len(rows)) or plan(self, rows, *rest),
    )
    flags = ["--sequences", "3", "--contexts", "2", "40", "--decode-steps", "2", "--rounds", "1", "--json"]
    main(["bench", "gpu_host", tiny_llama, *flags])
    rows = json.loads(capsys.readouterr().out)["steps"]
    assert [(row["context"], row["runner_ms"] > 0) for row in rows] == [(2, True)] * 2 + [(40, True)] * 2
    assert batches == [1, 2, *[3] * 6] * 4 and all(row["message_ms"] > 0 for row in rows)

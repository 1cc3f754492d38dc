from types import SimpleNamespace

from compilation.profiling import label
from compiled_llm.bench import host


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

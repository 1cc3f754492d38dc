"""compiled-llm bench plot: one chart from the saved results of `compare --json`."""

import argparse
import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiled_llm.requests.text_files import read_text

# Text stays text, whatever a model's name holds, and equal results give equal files.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "compiled-llm",
    "text.parse_math": False,
    "font.size": 9,
}


class _Bar(NamedTuple):
    workload: str
    median: float
    low: float
    high: float


def run(namespace: argparse.Namespace) -> None:
    check_ready(namespace.output)
    draw([_read_result(path) for path in namespace.results], namespace.output)


def check_ready(path: str) -> None:
    """For what should not come to light only after a long benchmark."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install 'compiled-llm[plot]'")
    target = Path(path).expanduser()
    if target.suffix.lower() != ".svg" or target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"cannot write a plot to {path}: name an .svg file in a folder that exists")


def _read_result(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        result = json.loads(text)
        _series([result])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not the output of `compiled-llm bench compare --json`") from None
    return result


def _series(results: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, _Bar]]:
    """Of two results for the same engine and workload, the later counts."""
    series: dict[str, dict[str, _Bar]] = {}
    for result in results:
        for row in result["standings"]:
            if row["peer"] is not None:
                level = str(row["contender"]).removeprefix("compiled-llm").strip()
                name = " ".join(filter(None, [Path(result["model"]).name, result["quantization"], level]))
                bar = _Bar(row["workload"], *(float(row[f"speedup{end}"]) for end in ("", "_low", "_high")))
                series.setdefault(name, {})[bar.workload] = bar
    return series


def draw(results: Sequence[Mapping[str, Any]], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    series = _series(results)
    if not series:
        raise ValueError("there is nothing to plot: no peer ran any of the workloads")
    workloads = list(dict.fromkeys(workload for bars in series.values() for workload in bars))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(7, 0.4 * len(series) * len(workloads)), 4), layout="constrained")
        axes, width = figure.subplots(), 0.8 / len(series)
        for index, (name, by_workload) in enumerate(series.items()):
            bars = by_workload.values()
            places = [workloads.index(bar.workload) - 0.4 + (index + 0.5) * width for bar in bars]
            spread = [[bar.median - bar.low for bar in bars], [bar.high - bar.median for bar in bars]]
            drawn = axes.bar(
                places, [bar.median for bar in bars], width, yerr=spread, label=name, ecolor="0.3"
            )
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_xticks(range(len(workloads)), workloads)
        axes.set_ylabel("Speed relative to the fastest peer")
        axes.set_title("; ".join(dict.fromkeys(str(result.get("device", "")) for result in results)))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=min(len(series), 3), frameon=False)
        try:
            figure.savefig(Path(path).expanduser(), format="svg", metadata={"Date": None})
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None

"""The report in a few lines, for the terminal."""

from collections.abc import Iterator
from typing import Any

_SLOWEST_KERNELS = 3


def summarize(report: dict[str, Any]) -> str:
    rows = list(_rows(report))
    width = max(len(heading) for heading, _ in rows)
    return "\n".join(f"{heading:<{width}}  {text}" for heading, text in rows)


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    config, machine = report["config"], report["machine"]
    yield "model", f"{report['model']} at -O{config['optimization_level']} on {machine['device']}"
    for remark in report["left_out"]:
        yield "", remark
    if report["stages"]:
        yield "pieces", f"{report['pieces']}, of which {report['distinct_pieces']} are distinct"
        yield "cache", "hit" if report["cache_hit"] else f"miss: {report['cache_miss_reason']}"
    else:
        mode = config["compilation_config"]["mode"]
        yield "pieces", f"none: compilation mode {mode} has no pieces, passes or cache"
    for stage in report["stages"][1:]:
        yield stage["name"], f"{stage['matches']} {'match' if stage['matches'] == 1 else 'matches'}"
        for miss in stage["near_misses"][:1]:
            yield "", f"not at {miss['place']}: {miss['reason']}" if miss["place"] else miss["reason"]
    if (left := report["left_to_aten"]) is not None:
        yield "left to ATen", ", ".join(sorted({op for each in left for op in each["ops"]})) or "nothing"
    if ordinary := report["ordinary_start"]:
        yield "ordinary start", _phases(ordinary["seconds"])
    yield "start with the dump", _phases(report["startup_seconds"])
    yield "graphs", f"{len(report['buckets'])}, in mode {config['compilation_config']['cudagraph_mode']}"
    for name, step in report["profile"].items():
        slowest = ", ".join(f"{row['name']} {row['share']:.0%}" for row in step["kernels"][:_SLOWEST_KERNELS])
        times = f"{step['step_seconds'] * 1e3:.1f} ms (median {step['median_step_seconds'] * 1e3:.1f})"
        yield f"{name} of {step['tokens']}", f"{times}: {slowest}"
        for warning in step["warnings"]:
            yield "", f"warning: {warning}"


def _phases(phases: dict[str, float]) -> str:
    times = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases.items())
    return f"{sum(phases.values()):.1f} s ({times})"

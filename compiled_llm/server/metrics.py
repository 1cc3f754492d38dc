"""The engine's metrics and its compile report, for Prometheus. They are read only when scraped."""

from collections.abc import Iterator

from prometheus_client import Metric as Family
from prometheus_client.registry import Collector

from compiled_llm.api.async_llm import AsyncLLM
from compiled_llm.engine.metrics import PREFIX, Counter, Gauge, Histogram, Metric, Vector


class EngineCollector(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm = llm
        self._labels = {"model_name": model_name, "engine": "0"}

    def collect(self) -> list[Family]:
        families: dict[str, Family] = {}
        for metric in (*self._llm.get_metrics(), *self._compile_metrics()):
            name, labels = metric.name, metric.labels | self._labels
            description = name.removeprefix(PREFIX).replace("_", " ")
            kind = "counter" if isinstance(metric, Vector) else type(metric).__name__.lower()
            family = families.setdefault(name, Family(name, description, kind))
            if isinstance(metric, Histogram):
                for bound, count in metric.buckets.items():
                    family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                family.add_sample(f"{name}_count", labels, metric.count)
                family.add_sample(f"{name}_sum", labels, metric.sum)
            elif isinstance(metric, Counter):
                family.add_sample(f"{name}_total", labels, metric.value)
            elif isinstance(metric, Vector):
                for position, count in enumerate(metric.values):
                    family.add_sample(f"{name}_total", labels | {"position": str(position)}, count)
            elif isinstance(metric, Gauge):
                family.add_sample(name, labels, metric.value)
        return list(families.values())

    def _compile_metrics(self) -> Iterator[Metric]:
        report = self._llm.compile_report()
        seconds = report.startup_seconds
        compile_seconds = sum(seconds.get(phase, 0.0) for phase in ("trace", "passes", "compile"))
        yield Gauge(PREFIX + "compile_time_seconds", {}, compile_seconds)
        yield Gauge(PREFIX + "compile_cache_hit", {}, report.cache_hit)
        yield Counter(PREFIX + "compilations", {}, report.compilations)
        yield Counter(PREFIX + "ungraphed_steps", {}, report.ungraphed_steps)
        for phase, duration in seconds.items():
            yield Gauge(PREFIX + "startup_time_seconds", {"phase": phase}, duration)
        for bucket in report.buckets:
            labels = {"kind": bucket.kind, "size": str(bucket.size)}
            yield Counter(PREFIX + "graph_replays", labels, bucket.replays)
            yield Counter(PREFIX + "graph_padded_tokens", labels, bucket.padded_tokens)

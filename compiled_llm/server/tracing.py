"""Sends a span for each request to an OpenTelemetry collector. No span holds a prompt or a reply."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from compilation.errors import ConfigError
from compiled_llm.server.observing import Observer, Visit

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@contextlib.contextmanager
def tracing(endpoint: str) -> Iterator[Observer]:
    """Spans are sent from a thread, so a collector that is slow or gone holds up no request."""
    protocol = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    if protocol not in _EXPORTERS:
        raise ConfigError(f"{_PROTOCOL} must be grpc or http/protobuf; got {protocol!r}")
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        )
    except ImportError:
        raise ConfigError("--otlp-traces-endpoint needs `pip install 'compiled-llm[otlp]'`") from None
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "compiled-llm"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(endpoint=endpoint)))
    try:
        yield partial(_record, provider.get_tracer("compiled_llm"))
    finally:
        provider.shutdown()


def _record(tracer: Any, visit: Visit) -> None:
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    if visit.scope["method"] != "POST":
        return
    outcome = visit.outcome
    # The gen_ai names are those of vLLM's spans.
    attributes = {
        "url.path": visit.scope["path"][:256],
        "http.response.status_code": visit.final_status,
        "gen_ai.request.id": visit.request_id,
        "gen_ai.response.id": outcome.response_id,
        "gen_ai.response.model": outcome.model,
        "gen_ai.response.finish_reasons": outcome.finish_reason and [outcome.finish_reason],
        "gen_ai.usage.prompt_tokens": outcome.prompt_tokens,
        "gen_ai.usage.completion_tokens": outcome.output_tokens,
        "gen_ai.latency.time_in_queue": outcome.queue_seconds,
        "gen_ai.latency.time_to_first_token": outcome.first_token_seconds,
        "gen_ai.latency.e2e": visit.seconds,
    }
    span = tracer.start_span(
        "llm_request",
        TraceContextTextMapPropagator().extract(dict(visit.headers)),
        SpanKind.SERVER,
        {name: value for name, value in attributes.items() if value is not None},
        start_time=visit.start_ns,
    )
    if visit.final_status >= 500:
        span.set_status(StatusCode.ERROR)
    span.end()

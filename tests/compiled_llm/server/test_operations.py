import datetime
import http.client
import http.server
import ipaddress
import json
import logging
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs
from compiled_llm.cli.main import main
from compiled_llm.config.server import ServerConfig
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.observing import Observed, log_access
from compiled_llm.server.tracing import tracing
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_tiny
from tests.support.servers import KEY, SCRIPTED, eventually, serving, user

TRACE = "0af7651916cd43dd8448eb211c80319c"


@contextmanager
def collector():
    """Yields the URL of a mock on loopback, and the spans that it has got."""
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(
                span for group in request.resource_spans for each in group.scope_spans for span in each.spans
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{mock.server_port}/v1/traces", spans
        finally:
            mock.shutdown()


def self_signed(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(
        address, False
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


def test_a_life_with_tls_a_root_path_a_json_log_and_traces(tiny_llama, tmp_path, monkeypatch):
    (hold := tmp_path / "hold").touch()
    monkeypatch.setenv("SCRIPT_WAITS_FOR", str(hold))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    certificate = self_signed(tmp_path / "server.pem")
    flags = [
        "--ssl-certfile",
        certificate,
        "--root-path",
        "/llm",
        "--access-log-format",
        "json",
        "--shutdown-timeout",
        "0",
    ]
    with (
        collector() as (endpoint, spans),
        serving(
            SCRIPTED, tiny_llama, tmp_path, *flags, "--otlp-traces-endpoint", endpoint, after="Listening"
        ) as server,
    ):

        def send(path, body=None, **headers):
            context = ssl.create_default_context(cafile=certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=120)
            connection.request(
                "POST" if body else "GET", path, body and json.dumps(body), {"x-api-key": KEY} | headers
            )
            return closing(connection)

        def ask(path):
            with send(path) as connection:
                response = connection.getresponse()
                return response.status, json.loads(response.read() or "{}")

        eventually(lambda: ask("/health")[1]["phase"] == "model")
        assert ask("/llm/health")[0] == 503
        headers = {"X-Request-Id": "early-1", "traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
        with send("/llm/v1/completions", {"prompt": "SAYsecret|"}, **headers) as early:
            hold.unlink()
            response = early.getresponse()
            assert (response.status, response.headers["x-request-id"]) == (200, "early-1")
        assert ask("/health")[0] == 200 and ask("/openapi.json")[1]["servers"] == [{"url": "/llm"}]

        endless = {"stream": True, "temperature": 0}
        with (
            send("/v1/messages", endless | {"messages": user("DAWDLE"), "max_tokens": 350}) as messages,
            send("/v1/responses", endless | {"input": "DAWDLE"}) as responses,
        ):
            streams = [messages.getresponse(), responses.getresponse()]
            server.process.send_signal(signal.SIGINT)
            first, second = (stream.read().decode().split("\n\n") for stream in streams)
        assert first[-2].startswith("event: error\n") and '"api_error"' in first[-2]
        assert second[-3].startswith("event: error\n") and second[-2].startswith("event: response.failed\n")
        assert server.process.wait(60) == 130

    lines = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{")]
    (line,) = (each for each in lines if each["request_id"] == "early-1")
    assert (
        line.items()
        >= {"path": "/v1/completions", "status": 200, "prompt_tokens": 10, "output_tokens": 7}.items()
    )
    assert (
        datetime.datetime.fromisoformat(line["time"]).tzinfo
        and [each["status"] for each in lines[-2:]] == [503] * 2
    )
    attributes = {each.key: each.value for each in spans[0].attributes}
    assert (len(spans), spans[0].trace_id.hex(), attributes["gen_ai.usage.completion_tokens"].int_value) == (
        3,
        TRACE,
        7,
    )
    assert "secret" not in server.log.read_text() + str(spans)


def test_spans_go_by_grpc_unless_told_otherwise(frontend, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    got, mock = [], grpc.server(ThreadPoolExecutor(1))
    servicer = SimpleNamespace(Export=lambda request, _: got.append(request) or ExportTraceServiceResponse())
    add_TraceServiceServicer_to_server(servicer, mock)
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    try:
        with tracing(f"http://127.0.0.1:{port}") as observer:
            app = Observed(create_app(frontend, None, ServerConfig()), [observer])
            TestClient(app).post("/v1/completions", json={"prompt": "SAYa|"})
    finally:
        mock.stop(None).wait()
    assert got[0].resource_spans[0].scope_spans[0].spans[0].name == "llm_request"


@pytest.mark.parametrize("as_json", [False, True])
def test_users_text_forges_no_line_and_no_header(frontend, caplog, as_json):
    app = Observed(create_app(frontend, None, ServerConfig()), [partial(log_access, as_json=as_json)])
    forged = "a\r\n2026 POST \x1b[2J status=200\u2028"
    with TestClient(app) as client, caplog.at_level(logging.INFO, "compiled_llm.access"):
        caplog.clear()
        replies = [
            client.get("/a%0D%0Ab%20200?key=secret", headers={"X-Request-Id": 'a" b=c'}),
            client.post("/v1/completions", json={"prompt": "a", forged: 1}),
        ]
    assert all(reply.headers["x-request-id"].startswith("req_") for reply in replies)
    first, second = lines = [record.getMessage() for record in caplog.records]
    assert all(line.isascii() and line.isprintable() and "secret" not in line for line in lines)
    assert r'"/a\r\nb 200"' in first and json.dumps(forged) in second


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-admin-routes", "needs --api-key"),
        ("--ssl-keyfile a", "needs ssl_certfile"),
        ("--ssl-certfile absent.pem", "cannot set up TLS from absent.pem"),
        ("--root-path llm", "slash"),
    ],
)
def test_bad_flags_are_reported_before_the_model_is_read(flags, message, capsys):
    assert main(["serve", "./no-such-model", "--port", "0", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_admin_routes_of_a_real_engine(tiny_llama, tmp_path):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")}
    options = {"optimization_level": 0, "device": "cpu", "dtype": "float32", "enable_lora": True}
    frontend = Frontend(AsyncEngineArgs(tiny_llama, profiler_config=profiler, **options))
    app = create_app(frontend, Access([KEY, "user"]), ServerConfig(enable_admin_routes=True))
    with frontend.llm, TestClient(app, headers={"x-api-key": KEY}) as client:

        def post(path, /, **body):
            return client.post(path, json=body or None).status_code

        def complete(**fields):
            reply = client.post(
                "/v1/completions", json={"prompt": "a" * 40, "temperature": 0} | fields
            ).json()
            if "error" in reply:
                return reply["error"]["code"]
            return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert client.post("/sleep", headers={"x-api-key": "user"}).status_code == 403
        text, _ = complete()
        assert (complete(), post("/reset_prefix_cache"), complete()) == ((text, True), 200, (text, False))

        assert (post("/sleep?level=3"), post("/sleep?level=2"), complete()) == (400, 200, 503)
        assert client.get("/is_sleeping").json() == {"is_sleeping": True} and client.get("/health").is_success
        assert (post("/wake_up?tags=weights&tags=kv_cache"), complete()) == (200, (text, False))

        adapter = {"lora_name": "sql", "lora_path": save_adapter(tiny_llama, tmp_path / "sql", 0).path}
        assert post("/v1/load_lora_adapter", lora_name="sql", lora_path=str(tmp_path)) == 400
        assert [post("/v1/load_lora_adapter", **adapter) for _ in range(2)] == [200, 400]
        assert complete(model="sql")[0] != text and client.get("/v1/models/sql").is_success
        assert [post("/v1/unload_lora_adapter", lora_name="sql") for _ in range(2)] == [200, 404]
        assert complete(model="sql") == 404

        assert (
            post("/reload_weights", path=save_tiny(tmp_path / "other", seed=1)) == 200
            and complete()[0] != text
        )
        assert (post("/reload_weights", path=str(tmp_path / "sql")), post("/reload_weights")) == (400, 200)
        assert (post("/stop_profile"), post("/start_profile"), complete(max_tokens=2)[0]) == (
            400,
            200,
            complete(max_tokens=2)[0],
        )
        assert client.post("/stop_profile").json() == {
            "traces": list(map(str, (tmp_path / "traces").iterdir()))
        }
        assert complete()[0] == text

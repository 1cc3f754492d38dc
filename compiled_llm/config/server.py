"""The options of `serve` and `run-batch`."""

import os
from typing import Literal

from compilation.errors import ConfigError
from compilation.option_types import expand_home
from compilation.options import config, option
from compiled_llm.config.origins import read_allowed_origins
from compiled_llm.requests.thoughts import ReasoningParser

ToolParser = Literal[
    "hermes",
    "llama3_json",
    "llama4_json",
    "mistral",
    "qwen3_coder",
    "qwen3_xml",
    "deepseek_v3",
    "deepseek_v31",
    "glm45",
    "glm47",
    "gemma4",
    "openai",
]


@config
class FrontendConfig:
    """How requests are answered, by `serve` and `run-batch`."""

    enable_log_requests: bool = option(False, "Log each request, prompt included.")
    served_model_name: list[str] = option(
        [], "Names that requests may give as their model. Default: MODEL.", several="NAME"
    )
    lora_modules: list[str] = option(
        [],
        "An adapter as NAME=PATH, which requests may then give as their model. Repeatable.",
        several="NAME=PATH",
    )
    chat_template: str | None = option(
        None, "A Jinja file, or Jinja text, that replaces the model's template."
    )
    reasoning_parser: ReasoningParser | None = option(
        None,
        "How the model writes its thoughts; none leaves them in the text. Default: as its template shows.",
    )
    enable_auto_tool_choice: bool = option(True, "Let the model choose whether to call a tool.")
    tool_call_parser: ToolParser | None = option(
        None, "How the model writes tool calls. Default: as its template shows."
    )
    max_request_bytes: int = option(8 * 2**20, "Largest request body or batch line.", minimum=1)


@config
class ServerConfig:
    """The HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port; 0 picks a free one.", minimum=0, maximum=65535)
    headless: bool = option(False, "Serve no HTTP, and run only ranks for the engine at master_addr.")
    api_key: list[str] | None = option(
        None,
        "Keys, one of which every route but /health asks for. Each has its own prefix cache.",
        secret=True,
        several="KEY",
        # One key may hold commas and brackets.
        normalize=lambda key: [key] if isinstance(key, str) else key,
    )
    allowed_origins: list[str] = option(
        [],
        "Origins of web pages that may use the server, with CORS; `*` for all. A JSON list, or repeated.",
        normalize=read_allowed_origins,
    )
    max_queued_requests: int = option(
        1024, "Open requests beyond max_num_seqs; any more get status 429.", minimum=0
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that open requests get to finish after SIGTERM.", minimum=0
    )
    max_stored_response_bytes: int = option(
        64 * 2**20, "Memory for each key's stored responses, which previous_response_id continues.", minimum=0
    )
    enable_admin_routes: bool = option(
        False, "Let the first API key sleep the engine, reload its weights, change adapters and profile it."
    )
    root_path: str = option("", "The path under which a proxy offers the server, such as /llm.")
    ssl_certfile: str | None = option(
        None, "A certificate chain in PEM, which turns TLS on.", normalize=expand_home
    )
    ssl_keyfile: str | None = option(
        None, "Its private key, unless that file holds it too.", normalize=expand_home
    )
    ssl_ca_certs: str | None = option(
        None, "The authorities that sign clients' certificates.", normalize=expand_home
    )
    ssl_cert_reqs: int = option(
        0, "Clients' certificates are ignored (0), optional (1) or required (2).", minimum=0, maximum=2
    )
    access_log_format: Literal["text", "json"] = option(
        "text", "The form of the line that each request logs."
    )
    disable_uvicorn_access_log: bool = option(False, "Log no line for each request.")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info",
        "At warning the access log has only failures, and at error only those with status 500 and up.",
    )
    otlp_traces_endpoint: str | None = option(
        None,
        "The URL of an OpenTelemetry collector, which gets a span for each request. Needs the otlp extra.",
    )

    def __post_init__(self) -> None:
        if self.root_path and not self.root_path.startswith("/"):
            raise ConfigError(f"root_path must begin with a slash; got {self.root_path!r}")
        # Otherwise the server would quietly speak plain HTTP, or let in any client.
        if not self.ssl_certfile and (self.ssl_certfile == "" or self.ssl_keyfile or self.ssl_ca_certs):
            raise ConfigError("TLS needs ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("ssl_cert_reqs needs ssl_ca_certs")
        # An unset shell variable would otherwise open the server to all.
        for name, values in (("host", [self.host]), ("api_key", self.api_key)):
            if values is not None and not (values and all(map(str.strip, values))):
                raise ConfigError(f"{name} is empty; give it a value, or leave it out")

    def api_keys(self) -> list[str]:
        """The variable has one on each line, since a key may hold any other character."""
        variable = os.environ.get("COMPILED_LLM_API_KEY")
        keys = [key.strip() for key in self.api_key or (variable or "").split("\n") if key.strip()]
        if variable is not None and not keys:
            raise ConfigError("COMPILED_LLM_API_KEY is empty; give it a value, or unset it")
        if self.enable_admin_routes and not keys:
            raise ConfigError("--enable-admin-routes needs --api-key")
        return keys

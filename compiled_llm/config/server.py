"""The options of `serve` and `run-batch`."""

from typing import Literal

from compilation.errors import ConfigError
from compilation.options import config, option


@config
class FrontendConfig:
    """How requests in OpenAI's format are answered, by `serve` and `run-batch`."""

    enable_log_requests: bool = option(False, "Log each request, prompt included.", shapes_code=False)
    served_model_name: list[str] = option(
        [], "A name that requests may give as their model. Repeatable. Default: MODEL.", shapes_code=False
    )
    lora_modules: list[str] = option(
        [],
        "An adapter as NAME=PATH, which requests may then give as their model. Repeatable.",
        several="NAME=PATH",
    )
    chat_template: str | None = option(
        None, "A Jinja file, or Jinja text, that replaces the model's template.", shapes_code=False
    )
    reasoning_parser: Literal["qwen3", "deepseek_r1"] | None = option(
        None,
        "Return the text in `<think>` tags apart from the answer. Both names do the same.",
        shapes_code=False,
    )
    enable_auto_tool_choice: bool = option(
        True, "Let the model choose whether to call a tool.", shapes_code=False
    )
    tool_call_parser: Literal["hermes"] = option(
        "hermes", "How the model writes tool calls.", shapes_code=False
    )
    max_request_bytes: int = option(
        8 * 2**20, "Largest request body or batch line.", shapes_code=False, minimum=1
    )


@config
class ServerConfig:
    """The HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on.", shapes_code=False)
    port: int = option(8000, "The port; 0 picks a free one.", shapes_code=False, minimum=0, maximum=65535)
    api_key: str | None = option(
        None, "A bearer token that every route but /health asks for.", shapes_code=False, secret=True
    )
    max_queued_requests: int = option(
        1024, "Open requests beyond max_num_seqs; any more get status 429.", shapes_code=False, minimum=0
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that open requests get to finish after SIGTERM.", shapes_code=False, minimum=0
    )

    def __post_init__(self) -> None:
        # An unset shell variable would otherwise open the server to all.
        for name in ("host", "api_key"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise ConfigError(f"{name} is empty; give it a value, or leave it out")

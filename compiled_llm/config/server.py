"""The options of `serve` and `run-batch`."""

import os
from typing import Literal

from compilation.errors import ConfigError
from compilation.options import config, option
from compiled_llm.config.origins import read_allowed_origins


@config
class FrontendConfig:
    """How requests in OpenAI's format are answered, by `serve` and `run-batch`."""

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
    reasoning_parser: Literal["qwen3", "deepseek_r1"] | None = option(
        None, "Return the text in `<think>` tags apart from the answer. Both names do the same."
    )
    enable_auto_tool_choice: bool = option(True, "Let the model choose whether to call a tool.")
    tool_call_parser: Literal["hermes"] = option("hermes", "How the model writes tool calls.")
    max_request_bytes: int = option(8 * 2**20, "Largest request body or batch line.", minimum=1)


@config
class ServerConfig:
    """The HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port; 0 picks a free one.", minimum=0, maximum=65535)
    api_key: list[str] | None = option(
        None,
        "Bearer tokens, one of which every route but /health asks for. Each has its own prefix cache.",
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

    def __post_init__(self) -> None:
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
        return keys

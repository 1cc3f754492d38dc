"""The sampling flags of generate and chat."""

import dataclasses
from typing import Any

from compilation.options import config, option
from compiled_llm.requests.sampling_params import SamplingParams


def as_list(value: Any) -> Any:
    """Keeps a lone string whole, commas and all."""
    return [value] if isinstance(value, str) else value


@config
class SamplingOptions:
    """How tokens are picked. What is left unset follows the model's generation_config.json."""

    max_tokens: int | None = option(
        None, "Most tokens in an output. Default: 128 for generate, no limit for chat."
    )
    temperature: float | None = option(None, "0 always takes the likeliest token.")
    top_p: float | None = option(None, "Keep the likeliest tokens up to this probability.")
    top_k: int | None = option(None, "Keep this many tokens; 0 keeps all.")
    min_p: float | None = option(None, "Keep tokens at least this likely beside the best.")
    repetition_penalty: float | None = option(None, "Above 1 discourages tokens already seen.")
    presence_penalty: float | None = option(None, "Taken off each token already generated.")
    frequency_penalty: float | None = option(None, "The same, once for each occurrence.")
    stop: list[str] | None = option(None, "End before this text. Repeatable.", normalize=as_list)
    ignore_eos: bool | None = option(None, "Go on past the end-of-sequence token.")

    def __post_init__(self) -> None:
        # A value out of range should show now, not after the model has loaded.
        self.over(SamplingParams())

    def over(self, defaults: SamplingParams, **command_defaults: Any) -> SamplingParams:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(defaults, **command_defaults | given)

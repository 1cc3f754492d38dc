"""What `speculative_config` takes."""

from typing import Literal

from compilation.errors import ConfigError
from compilation.option_types import expand_home
from compilation.options import config, option

_DEFAULT_TOKENS = {"ngram": 16, "draft_model": 8}
_DEFAULT_LOOKUP_MIN, _DEFAULT_LOOKUP_MAX = 2, 5
_KEYS_OF_METHOD = {
    "ngram": "prompt_lookup_min prompt_lookup_max",
    "draft_model": "model revision quantization max_model_len enforce_eager draft_tensor_parallel_size",
}


@config
class SpeculativeConfig:
    """Where drafts come from, and how long they may be."""

    method: Literal["ngram", "draft_model"] | None = option(
        None, "ngram looks the context up in itself. Default: draft_model, if model is given."
    )
    model: str | None = option(None, "The draft model, with the target's token ids.", normalize=expand_home)
    num_speculative_tokens: int | None = option(
        None,
        "Most tokens in a draft; fewer are drafted where more would not pay. Default: 16 for ngram, else 8.",
        minimum=1,
    )
    prompt_lookup_min: int | None = option(None, "Fewest last tokens that must match. Default: 2.", minimum=1)
    prompt_lookup_max: int | None = option(
        None, "Most last tokens that are looked up. Default: 5.", minimum=1, maximum=64
    )
    disable_by_batch_size: int | None = option(
        None, "Draft nothing while this many sequences run, or more.", minimum=2
    )
    revision: str | None = option(None, "Branch, tag or commit of the draft model.")
    quantization: str | None = option(None, "Of the draft model, which does not take the target's.")
    max_model_len: int | None = option(
        None,
        "Longer sequences go on without drafts. Default: the shorter limit of the two models.",
        minimum=1,
    )
    enforce_eager: bool | None = option(None, "Do not compile the draft model. Default: as the target.")
    draft_tensor_parallel_size: int | None = option(
        None, "The draft model runs on one device, so this must be 1.", minimum=1
    )

    def __post_init__(self) -> None:
        if self.model in ("ngram", "[ngram]") and self.method != "draft_model":  # as vLLM takes it
            self._set(method="ngram", model=None)
        if self.method != "ngram" and not self.model:
            raise ConfigError('speculative_config needs {"method": "ngram"}, or a draft as {"model": "NAME"}')
        method = self.method or "draft_model"
        for owner, keys in _KEYS_OF_METHOD.items():
            for key in keys.split():
                if owner != method and getattr(self, key) is not None:
                    raise ConfigError(f"speculative_config: {key} is for the method {owner}, not {method}")
        if (size := self.draft_tensor_parallel_size) not in (None, 1):
            raise ConfigError(f"draft_tensor_parallel_size must be 1, as a draft has one device; got {size}")
        self._set(
            method=method, num_speculative_tokens=self.num_speculative_tokens or _DEFAULT_TOKENS[method]
        )
        if method == "ngram":
            most = self.prompt_lookup_max or max(self.prompt_lookup_min or 1, _DEFAULT_LOOKUP_MAX)
            fewest = self.prompt_lookup_min or min(most, _DEFAULT_LOOKUP_MIN)
            if fewest > most:
                raise ConfigError(
                    f"prompt_lookup_min must be at most prompt_lookup_max ({most}); got {fewest}"
                )
            self._set(prompt_lookup_min=fewest, prompt_lookup_max=most)

    @property
    def max_tokens(self) -> int:
        assert self.num_speculative_tokens is not None
        return self.num_speculative_tokens

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

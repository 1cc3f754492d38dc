"""The parameters and outputs of `embed`, `classify` and `score`."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from compiled_llm.requests.inputs import RequestError, is_integer

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What is None follows the checkpoint and `pooler_config`."""

    # Keeps so many of an embedding's first features, before it is normalized.
    dimensions: int | None = None
    # Whether an embedding is normalized, and a classifier's logits go through its activation.
    use_activation: bool | None = None
    # Another name for `use_activation`.
    normalize: bool | None = None
    # Cuts a longer text to so many tokens; -1 is max_model_len. Without it, such a text is refused.
    truncate_prompt_tokens: int | None = None
    # One of the checkpoint's prompts, such as "query", to put before each text.
    prompt_name: str | None = None

    def __post_init__(self) -> None:
        if (size := self.dimensions) is not None and not (is_integer(size) and size > 0):
            raise RequestError(f"dimensions must be an integer of at least 1; got {size!r:.80}")
        if (count := self.truncate_prompt_tokens) is not None and not (
            is_integer(count) and (count > 0 or count == -1)
        ):
            raise RequestError(f"truncate_prompt_tokens must be -1 or at least 1; got {count!r:.80}")
        for name, kind in (("use_activation", bool), ("normalize", bool), ("prompt_name", str)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise RequestError(f"{name} must be a {kind.__name__}; got {value!r:.80}")
        if {self.use_activation, self.normalize} == {True, False}:
            raise RequestError("normalize is another name for use_activation; give only one")


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    # The name of the likeliest class.
    label: str

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True

"""Whether an engine can serve: it may be asleep, or lack some of its weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from compiled_llm.requests.inputs import RequestError, is_integer

# What becomes of unfinished requests: they finish first, or end with the reason "abort".
Mode = Literal["wait", "abort"]
NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

TAGS = ("weights", "kv_cache")


@dataclass
class Readiness:
    # The tags that `wake_up` has yet to name.
    asleep: set[str] = field(default_factory=set)
    # Weights that a level 2 sleep dropped, and no checkpoint has.
    missing: list[str] = field(default_factory=list)
    # Weights whose writing was cut short, and whether a whole checkpoint's was.
    torn: set[str] = field(default_factory=set)
    reload_torn: bool = False

    def require(self) -> None:
        if self.asleep:
            raise RequestError("the engine is asleep; call wake_up() first")
        if self.missing:
            raise RequestError(
                f"a level 2 sleep dropped the updated weights, and {len(self.missing)} are still missing, "
                f"such as {self.missing[0]}; give them to update_weights, or call reload_weights"
            )
        if self.reload_torn:
            raise RequestError("reload_weights was cut short, which left the weights mixed; call it again")
        if self.torn:
            raise RequestError(
                f"an update was cut short, which left {len(self.torn)} weights in doubt, such as "
                f"{min(self.torn)}; give them to update_weights again, or call reload_weights"
            )


def as_weights(named_tensors: NamedTensors) -> dict[str, Any]:
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable):
        raise RequestError(f"named_tensors must hold (name, tensor) pairs; got {type(pairs).__name__}")
    weights = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise RequestError(f"named_tensors must hold (name, tensor) pairs; got a {type(pair).__name__}")
        name, tensor = pair
        if name in weights:
            raise RequestError(f"named_tensors has {name!r:.200} twice")
        # A trainer's parameter would drag its gradient to other processes.
        weights[name] = tensor.detach() if hasattr(tensor, "detach") else tensor
    if not weights:
        raise RequestError("named_tensors is empty; if it is an iterator, it may have been used up")
    return weights


def waits(mode: Mode) -> bool:
    if mode not in ("wait", "abort"):
        raise RequestError(f"mode must be 'wait' or 'abort'; got {mode!r:.80}")
    return mode == "wait"


def check_level(level: int) -> None:
    if not is_integer(level) or level not in (1, 2):
        raise RequestError(f"level must be 1 or 2; got {level!r:.80}")


def as_tags(tags: Iterable[str] | None) -> set[str]:
    named = list(TAGS) if tags is None else list(tags) if isinstance(tags, Iterable) else [tags]
    if not all(tag in TAGS for tag in named):
        raise RequestError(f"tags must be a list of 'weights' and 'kv_cache'; got {tags!r:.80}")
    return set(named)

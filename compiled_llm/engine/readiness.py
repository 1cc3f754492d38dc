"""Whether an engine can serve: it may be asleep, or lack some of its weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from compiled_llm.requests.inputs import RequestError, absolute_if_folder, is_integer
from model_executor.control import Command, ReloadWeights, Sleep, UpdateWeights, WakeUp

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

    def track(self, command: Command[Any], run: Callable[[Command[Any]], Any]) -> Any:
        """Runs a command, and notes what that leaves undone. The worst is assumed until it has returned."""
        torn, reload_torn = self.torn, self.reload_torn
        try:
            match command:
                case Sleep():
                    self.asleep = set(TAGS)
                case WakeUp(tags):
                    # Until the last tag, an update takes only the weights' memory.
                    if self.asleep and self.asleep <= tags:
                        self.missing = run(command)
                    self.asleep -= tags
                    return self.missing
                case UpdateWeights(tensors):
                    self.torn = torn | tensors.keys()
                    self.missing = run(command)
                    self.torn = torn - tensors.keys()
                    return self.missing
                case ReloadWeights():
                    self.reload_torn = True
                    run(command)
                    self.missing, self.torn, self.reload_torn = [], set(), False
                    return None
            return run(command)
        except ValueError:
            self.torn, self.reload_torn = torn, reload_torn
            raise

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


def as_source(path: str | os.PathLike[str] | None) -> str | None:
    if not isinstance(path, str | os.PathLike | None):
        raise RequestError(f"path must be a checkpoint's folder or name; got {path!r:.80}")
    return None if path is None else absolute_if_folder(path)


def as_level(level: int) -> int:
    if not is_integer(level) or level not in (1, 2):
        raise RequestError(f"level must be 1 or 2; got {level!r:.80}")
    return int(level)


def as_tags(tags: Iterable[str] | None) -> frozenset[str]:
    named = list(TAGS) if tags is None else list(tags) if isinstance(tags, Iterable) else [tags]
    if not all(tag in TAGS for tag in named):
        raise RequestError(f"tags must be a list of 'weights' and 'kv_cache'; got {tags!r:.80}")
    return frozenset(named)

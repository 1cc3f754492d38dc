"""Stand-ins for the parts of a Transformers model that may mix tokens or route them. Each leaves one op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from model_executor.models.importer.origins import Refusal

_library = torch.library.Library("compiled_llm_seam", "DEF")
for _schema, _fake in {
    "mask(Tensor like, int number, Tensor? padding, Tensor? positions) -> Tensor": (
        lambda like, *_: like.new_empty(1, 1, like.shape[0], like.shape[0])
    ),
    "attend(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor? sinks, float scale, float softcap)"
    " -> Tensor": lambda q, _, v, *__: q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]),
    "attend_by_distance(Tensor query, Tensor key, Tensor value, Tensor bias, float scale) -> Tensor": (
        lambda q, *_: q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])
    ),
    "images(Tensor x, int level) -> Tensor": lambda x, _: x.new_empty(x.shape),
    "route(Tensor x, Tensor ids, Tensor stack, bool transposed) -> Tensor": (
        lambda x, ids, stack, transposed: x.new_empty(*ids.shape, stack.shape[2 if transposed else 1])
    ),
    "conv(Tensor x, Tensor weight, Tensor? bias, str activation, int dilation) -> Tensor": (
        lambda x, *_: x.new_empty(x.shape)
    ),
    "scan(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor? beta, Tensor? rates, float scale,"
    " bool normalize) -> Tensor": lambda _, __, value, *___: value.new_empty(value.shape),
}.items():
    _library.impl(_library.define(_schema), _fake, "Meta")
_library.impl(_library.define("pool(Tensor x) -> Tensor"), lambda x: x.clone(), "CompositeExplicitAutograd")
_ops = torch.ops.compiled_llm_seam
MASK, ATTEND, ROUTE = _ops.mask.default, _ops.attend.default, _ops.route.default
CONV, SCAN = _ops.conv.default, _ops.scan.default
ATTEND_BY_DISTANCE, POOL, IMAGES = _ops.attend_by_distance.default, _ops.pool.default, _ops.images.default

# Passed on to every function that mixes tokens, and of no effect on its result. The mask has the window.
_IDLE_ARGUMENTS = {
    *("position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "is_causal"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "sliding_window", "dropout"),
    *("position_embeddings", "deterministic"),
}


def require_idle(function: str, arguments: Mapping[str, Any]) -> None:
    for name, given in arguments.items():
        is_off = given is None or (given is False and name.startswith("return_"))
        if not is_off and name not in _IDLE_ARGUMENTS:
            raise Refusal(f"{function} takes the unknown argument {name}")


@dataclass
class Seams:
    # For each mask, whether a query at one position sees a key at another.
    predicates: list[Callable[..., Tensor]] = field(default_factory=list)
    # Those that Transformers would search for the starts of packed sequences, before it makes the next mask.
    positions: Tensor | None = None

    def note_positions(self, positions: Tensor) -> None:
        self.positions = positions

    def mask(self, *, q_length: int, mask_function: Any, attention_mask: Any, **_: Any) -> Tensor:
        self.predicates.append(mask_function)
        positions, self.positions = self.positions, None
        return MASK(torch.empty(q_length), len(self.predicates) - 1, attention_mask, positions)

    def attention(
        self, _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        scale, softcap, sinks = (options.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        if attention_mask is None:
            raise Refusal("attention is given no mask, so it is not causal")
        require_idle("attention", options)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return ATTEND(query, key, value, attention_mask, sinks, scale, softcap or 0.0), None

"""Reads from config.json how a compressed-tensors checkpoint is quantized, and refuses what we cannot run."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from compilation.ops.quantized import BLOCK
from model_executor.checkpoint import QUANTIZED, Checkpoint
from model_executor.checkpoint.quantization import unsupported
from model_executor.formats.integers import Scheme
from model_executor.loader.published import FP8
from model_executor.loader.stored import StoredLayers
from model_executor.models.hf_config import HFConfig, malformed
from model_executor.models.spec import ModelSpec

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")
_REFUSED_SECTIONS = {
    "transform_config": "transforms (transform_config)",
    "moe_sparsity_config": "sparsity (moe_sparsity_config)",
}


class _UnsupportedError(Exception):
    """Holds the name of a feature."""


class Group(NamedTuple):
    scheme: Scheme
    # Those that share a scale.
    features: int = 1


@dataclass(frozen=True, kw_only=True)
class CompressedLayers(StoredLayers):
    targets: Mapping[str, Group]
    ignore: list[str]
    # The layers that have scales. Nothing else tells which of an imported model's are of the class Linear.
    only: frozenset[str] | None = None

    def format_of(self, name: str) -> Scheme | None:
        group = self._group_of(name)
        return None if group is None else group.scheme

    def block_features_of(self, weight: str) -> int:
        group = self._group_of(self.without_prefix(weight.removesuffix(".weight")))
        return group.features if group else 1

    def _group_of(self, name: str) -> Group | None:
        """An exact name wins over a pattern, and a pattern over a class."""
        names = self.spellings(name)
        if self.only is not None and self.only.isdisjoint(names):
            return None
        kind = "Embedding" if name in _EMBEDDINGS else "Linear"

        def matches(target: str) -> bool:
            if target.startswith("re:"):
                return any(_pattern(target).match(full) for full in names)
            return target == kind or target in names

        if any(map(matches, self.ignore)):
            return None
        ranked = sorted(filter(matches, self.targets), key=lambda t: (t == kind, t.startswith("re:"), t))
        return self.targets[ranked[0]] if ranked else None


def compressed_layers(
    checkpoint: Checkpoint, config: HFConfig, spec: ModelSpec, prefixes: tuple[str, ...], head: str
) -> CompressedLayers:
    try:
        layers = CompressedLayers(
            "compressed-tensors", prefixes, head, targets=_targets(config), ignore=config.items("ignore", str)
        )
        if spec.recipe is not None:
            scaled = (
                name for name, header in checkpoint.tensor_headers().items() if header.dtype == QUANTIZED
            )
            layers = replace(layers, only=frozenset(name.removesuffix(".weight") for name in scaled))
        if layers.format_of("embed_tokens"):
            raise _UnsupportedError("a quantized embedding")
        if spec.tie_embeddings and layers.format_of("lm_head"):
            raise _UnsupportedError("a quantized lm_head that is tied to the embedding")
    except _UnsupportedError as feature:
        raise unsupported(checkpoint.name, feature) from None
    return layers


def _targets(config: HFConfig) -> dict[str, Group]:
    for key, feature in _REFUSED_SECTIONS.items():
        if config.get(key):
            raise _UnsupportedError(feature)
    # Zeros that are stored as any other weight is need nothing from us.
    if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
        raise _UnsupportedError(f"sparsity ({sparsity})")
    targets: dict[str, Group] = {}
    groups = config.section("config_groups")
    for name in groups.values:
        group = groups.section(name)
        targets |= dict.fromkeys(group.items("targets", str), _group(group))
        if (stored_as := group.get("format", config.get("format"))) not in _FORMATS:
            raise _UnsupportedError(f"the format {stored_as}")
    if not targets:
        raise _UnsupportedError("no config_groups")
    for target in (*targets, *config.items("ignore", str)):
        if target.startswith("re:"):
            _pattern(target)
    return targets


def _group(group: HFConfig) -> Group:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        raise _UnsupportedError("a group that quantizes activations alone")
    if group.get("output_activations"):
        raise _UnsupportedError("output activations")
    if weights.get("dynamic"):
        raise _UnsupportedError("dynamic weights")
    kind, is_symmetric = _kind(weights), weights.flag("symmetric", True)
    if kind not in ("int4", "int8", "fp8") or (kind == "fp8" and not is_symmetric):
        raise _UnsupportedError(f"{'' if is_symmetric else 'asymmetric '}{kind} weights")
    if inputs.values and (kind == "int4" or _kind(inputs) != kind):
        raise _UnsupportedError(
            f"W{weights.size('num_bits', 8)}A{inputs.size('num_bits', 8)} ({_kind(inputs)} activations)"
        )
    # However a checkpoint would scale its activations, we scale each block of them as we go, which is finer.
    rounds = bool(inputs.values)
    if kind != "fp8":
        scaling = "plain" if is_symmetric else "zero"
        return Group(Scheme(int(kind[3]), _group_size(weights), "float32", rounds, scaling=scaling))
    if weights.get("strategy") != "block":
        return Group(replace(FP8, group=_group_size(weights), rounds_inputs=rounds))
    block = weights.items("block_structure", int)
    if len(block) != 2 or min(block) < 1 or block[1] % BLOCK:
        raise _UnsupportedError(f"blocks of {block}")
    return Group(replace(FP8, group=block[1], rounds_inputs=rounds), block[0])


def _kind(arguments: HFConfig) -> str:
    kind = arguments.get("type", "int")
    return f"{'fp' if kind == 'float' else kind}{arguments.size('num_bits', 8)}"


def _group_size(weights: HFConfig) -> int:
    grouped = weights.get("group_size", -1) != -1
    strategy = weights.get("strategy", "group" if grouped else "channel")
    if strategy in ("channel", "tensor"):
        return 0
    if strategy != "group":
        raise _UnsupportedError(f"weight scales by {strategy}")
    if (size := weights.size("group_size")) % BLOCK:
        raise _UnsupportedError(f"a group_size of {size} (not a multiple of {BLOCK})")
    return size


@functools.cache
def _pattern(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error:
        raise malformed("each re: entry of quantization_config", "a regular expression", target) from None

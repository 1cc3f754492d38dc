"""Reads from config.json how a compressed-tensors checkpoint is quantized, and refuses what we cannot run."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from compilation.ops.quantized import BLOCK
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.formats.integers import Scheme
from model_executor.models.hf_config import HFConfig, malformed
from model_executor.models.registry import model_class
from model_executor.models.spec import ModelSpec

SchemeOf = Callable[[str], Scheme | None]

_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")
_REFUSED_SECTIONS = {
    "kv_cache_scheme": "a calibrated KV cache (kv_cache_scheme)",
    "transform_config": "transforms (transform_config)",
    "moe_sparsity_config": "sparsity (moe_sparsity_config)",
}


class _UnsupportedError(Exception):
    """Holds the name of a feature."""


@dataclass(frozen=True)
class CompressedLayers:
    targets: Mapping[str, Scheme]
    ignore: list[str]
    # What may stand before our layers' names, which targets spell out in full.
    prefixes: tuple[str, ...]
    # The checkpoint's name for the layer that we call lm_head.
    head: str = "lm_head"
    # The layers that have scales. Nothing else tells which of an imported model's are of the class Linear.
    only: frozenset[str] | None = None

    def scheme_of(self, name: str) -> Scheme | None:
        """An exact name wins over a pattern, and a pattern over a class."""
        names = [prefix + name for prefix in self.prefixes] + [self.head] * (name == "lm_head")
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

    def scheme_of_stored(self, name: str) -> Scheme | None:
        """`name` has the checkpoint's prefix."""
        return self.scheme_of(min((name.removeprefix(prefix) for prefix in self.prefixes), key=len))


def compressed_layers(
    checkpoint: Checkpoint, hf_overrides: Mapping[str, Any], spec: ModelSpec
) -> CompressedLayers | None:
    """None for a checkpoint that is not quantized."""
    config = quantization_config(checkpoint, hf_overrides)
    if not config.values:
        return None
    try:
        targets = _targets(config)
        layers = CompressedLayers(targets, config.items("ignore", str), model_class(spec).checkpoint_prefixes)
        if (recipe := spec.recipe) is not None:
            (head,), scales = (
                recipe.head["weights"],
                (name.rpartition(".") for name in checkpoint.tensor_headers()),
            )
            scaled = frozenset(layer for layer, _, key in scales if key == "weight_scale")
            layers = replace(layers, head=recipe.renamed.get(head, head).removesuffix(".weight"), only=scaled)
        if layers.scheme_of("embed_tokens"):
            raise _UnsupportedError("a quantized embedding")
        if spec.tie_embeddings and layers.scheme_of("lm_head"):
            raise _UnsupportedError("a quantized lm_head that is tied to the embedding")
    except _UnsupportedError as feature:
        raise CheckpointError(
            f"{checkpoint.name!r} is quantized with {feature}, which is not supported. Use a compressed-"
            "tensors W8A16, W8A8 or W4A16 checkpoint, or an unquantized one with quantization int8 or int4"
        ) from None
    return layers


def quantization_config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> HFConfig:
    values = checkpoint.read_json("config.json") or {}
    # The library's early releases wrote the second key.
    key = "quantization_config" if values.get("quantization_config") else "compression_config"
    config = HFConfig(values, checkpoint.name).section(key)
    if "quantization_config" not in overrides:
        return config
    changes = HFConfig(overrides, checkpoint.name).section("quantization_config")
    return config.with_values(**changes.values) if changes.values else changes


def _targets(config: HFConfig) -> dict[str, Scheme]:
    if (method := config.get("quant_method", "an unnamed method")) != "compressed-tensors":
        raise _UnsupportedError(method)
    for key, feature in _REFUSED_SECTIONS.items():
        if config.get(key):
            raise _UnsupportedError(feature)
    # Zeros that are stored as any other weight is need nothing from us.
    if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
        raise _UnsupportedError(f"sparsity ({sparsity})")
    targets: dict[str, Scheme] = {}
    groups = config.section("config_groups")
    for name in groups.values:
        group = groups.section(name)
        targets |= dict.fromkeys(group.items("targets", str), _scheme(group))
        if (stored_as := group.get("format", config.get("format"))) not in _FORMATS:
            raise _UnsupportedError(f"the format {stored_as}")
    if not targets:
        raise _UnsupportedError("no config_groups")
    for target in (*targets, *config.items("ignore", str)):
        if target.startswith("re:"):
            _pattern(target)
    return targets


def _scheme(group: HFConfig) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        raise _UnsupportedError("a group that quantizes activations alone")
    if group.get("output_activations"):
        raise _UnsupportedError("output activations")
    bits = _symmetric_bits(weights, "weights")
    if bits not in (4, 8):
        raise _UnsupportedError(f"{bits}-bit weights")
    # The other orders change only how the codes were found.
    if weights.get("actorder", False) not in (False, "weight", "static"):
        raise _UnsupportedError(f"activation order (actorder {weights.get('actorder')})")
    if weights.get("dynamic"):
        raise _UnsupportedError("dynamic weights")
    if inputs.values:
        if (pair := (bits, _symmetric_bits(inputs, "activations"))) != (8, 8):
            raise _UnsupportedError("W{}A{}".format(*pair))
        if inputs.get("dynamic") is not True:
            raise _UnsupportedError("static activation scales")
        if (strategy := inputs.get("strategy")) != "token":
            raise _UnsupportedError(f"activation scales by {strategy}")
    return Scheme(4 if bits == 4 else 8, _group_size(weights), "float32", bool(inputs.values))


def _symmetric_bits(arguments: HFConfig, what: str) -> int:
    bits, kind = arguments.size("num_bits", 8), arguments.get("type", "int")
    if kind != "int":
        raise _UnsupportedError(f"{'fp' if kind == 'float' else kind}{bits} {what}")
    if not arguments.flag("symmetric", True):
        raise _UnsupportedError(f"asymmetric {what}")
    return bits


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

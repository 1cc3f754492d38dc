"""All that the importer needs of Transformers. Much of it is private, so a name that is gone fails here."""

import contextlib
import copy
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.auto import modeling_auto

from compilation.torch_internals import OpInterceptor, schema
from model_executor.checkpoint import CheckpointError
from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.recurrent_seams import STAND_INS
from model_executor.models.importer.seams import ATTEND_BY_DISTANCE, IMAGES, ROUTE, Seams

logger = logging.getLogger(__name__)

FOLDER, VERSION = str(Path(transformers.__file__).parent), transformers.__version__
_SEAM, _COUNTER = "compiled_llm", "create_position_ids_from_input_ids"
# MPNet gives all keys from this distance on the same bias.
_MPNET_REACH = 128
_GENERATIVE = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)


def model_class(values: Mapping[str, Any]) -> type | None:
    """Transformers' own class for a config.json, or one that was registered with it."""
    named, known = values.get("architectures") or [], transformers.CONFIG_MAPPING
    config_class = known[values["model_type"]] if values.get("model_type") in known else None
    classes = [mapping[config_class] for mapping in _GENERATIVE if config_class in mapping]
    # The text model of a multimodal type is not always listed under a type of its own.
    listed = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    classes = classes or [getattr(transformers, name) for name in named if name in listed]
    # Some checkpoints name the model without its head, which is tied.
    wanted = {form.lower() for name in named for form in (name, re.sub("Model$", "ForCausalLM", name))}
    return next((each for each in classes if not named or each.__name__.lower() in wanted), None)


def pooling_class(values: Mapping[str, Any], task: str, name: str) -> type:
    """The model without a head to embed, and with its head to classify."""
    known, kind = transformers.CONFIG_MAPPING, values.get("model_type")
    classes = (
        modeling_auto.MODEL_MAPPING
        if task == "embed"
        else modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    )
    if kind not in known or known[kind] not in classes:
        raise CheckpointError(
            f"{name!r} has the model_type {kind!r}, which Transformers {VERSION} cannot {task} with. "
            "A pooling model cannot run from a checkpoint's own code"
        )
    if "AutoModel" in (values.get("auto_map") or ()):
        logger.warning("%r has code of its own, which may differ. Transformers' class is used.", name)
    return classes[known[kind]]


def uncounted_token(base: Any) -> int | None:
    """RoBERTa and its like count positions from this token's id on, and skip the token itself."""
    embeddings = getattr(base, "embeddings", None)
    return embeddings.padding_idx if embeddings is not None and _counter_of(embeddings) else None


def positions_replaced(base: Any, positions: Tensor) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(_counter_of(base.embeddings), _COUNTER, lambda *_, **__: positions)


def _counter_of(embeddings: Any) -> Any:
    owners = (embeddings, sys.modules[type(embeddings).__module__])
    return next((owner for owner in owners if hasattr(owner, _COUNTER)), None)


def base_output(base: Any, hidden: Tensor) -> Any:
    """What the model without its head gives, if these are its last hidden states."""
    if hasattr(base, "pooler_activation") and base.pooler is not None:  # ALBERT
        pooled = base.pooler_activation(base.pooler(hidden[:, 0]))
    else:
        pooled = base.pooler(hidden) if getattr(base, "pooler", None) else None
    return BaseModelOutputWithPooling(last_hidden_state=hidden, pooler_output=pooled)


def is_other_head(model: Any, stored_name: str) -> bool:
    """Whether the tensor is one that a checkpoint has for another task than the model's."""
    parts = stored_name.removeprefix(f"{model.base_model_prefix}.").split(".")
    own = {name for each in (model, model.base_model) for name, _ in each.named_children()}
    return parts[0] not in own or parts[-1] == "position_ids"


def registered_classes(values: Mapping[str, Any]) -> list[type]:
    """The model and config that this process has registered for the config's type, with their own bases."""
    return [
        base
        for config_class, kind in _GENERATIVE[0]._extra_content.items()
        if config_class.model_type == values.get("model_type")
        for base in (*kind.__mro__, *config_class.__mro__)
        if base.__module__.partition(".")[0]
        not in ("transformers_modules", "transformers", "torch", "huggingface_hub", *sys.stdlib_module_names)
    ]


def has_only_recurrent_layers(config: Any) -> bool:
    return set(getattr(config, "layer_types", None) or [None]) <= {"conv", "linear_attention"}


def remote_class(values: Mapping[str, Any], folder: Path) -> type:
    reference = values["auto_map"]["AutoModelForCausalLM"]
    try:
        return get_class_from_dynamic_module(reference, folder)
    except Exception as error:  # It may raise anything.
        raise CheckpointError(
            f"the checkpoint's own code fails to load ({type(error).__name__}: {error})"
        ) from error


def build_without_weights(kind: Any, values: Mapping[str, Any]) -> Any:
    """Its parameters are on the meta device. Buffers that no checkpoint holds have their real values."""
    kept = {
        key: value
        for key, value in values.items()
        if key not in ("quantization_config", "compression_config")
    }
    try:
        config = kind.config_class.from_dict(kind.config_class._decode_special_floats(copy.deepcopy(kept)))
        with torch.device("meta"):
            model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager")
    except Exception as error:  # A config class may raise anything.
        raise CheckpointError(
            f"Transformers cannot build {kind.__name__} from config.json: {error}"
        ) from error
    model.to("meta")  # some ways to make a tensor ignore the default device
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.full_like(buffer, _unset(buffer), device="cpu"))
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True
    with _WriteGuard(stored):
        model.initialize_weights()  # as from_pretrained does after loading, to compute those buffers
    _set_implementations(model, "eager")
    return model.eval().requires_grad_(False)


class _WriteGuard(OpInterceptor):
    """A careless `_init_weights` changes what was loaded, and the checkpoint then means something else."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {tensor.untyped_storage(): name for name, tensor in stored.items()}

    def intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schema(op).is_mutable and (name := self._names.get(args[0].untyped_storage())):
            raise Refusal(f"its _init_weights changes the stored {name} with {op} after loading")
        return op(*args, **kwargs)


def _unset(buffer: Tensor) -> float:
    return torch.nan if buffer.is_floating_point() else 0


def _set_implementations(model: nn.Module, name: str) -> None:
    for part in model.modules():
        if isinstance(config := getattr(part, "config", None), transformers.PreTrainedConfig):
            config._experts_implementation_internal = name
            # The attention of an older model reads this name to choose among its own ways.
            if name == "eager" or hasattr(sys.modules[type(part).__module__], "ALL_ATTENTION_FUNCTIONS"):
                config._attn_implementation_internal = name


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Its warnings about slow kernels do not apply, since the engine runs its own."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def seams_installed(model: nn.Module, seams: Seams) -> Iterator[None]:
    transformers.AttentionInterface.register(_SEAM, seams.attention)
    transformers.AttentionMaskInterface.register(_SEAM, seams.mask)
    ExpertsInterface.register(_SEAM, _run_experts)
    _set_implementations(model, _SEAM)
    try:
        # The trace is of one sequence, with no padding on its left.
        with (
            _recurrences_replaced(model),
            _distance_bias_replaced(model),
            mock.patch.object(
                transformers.PreTrainedModel, "warn_if_padding_and_no_attention_mask", lambda *_: None
            ),
            mock.patch.multiple(
                masking_utils,
                find_packed_sequence_indices=seams.note_positions,
                chunked_overlay=lambda size, _: lambda _b, _h, query, key: query // size == key // size,
            ),
        ):
            yield
    finally:
        _set_implementations(model, "eager")


@contextlib.contextmanager
def images_marked(model: Any, levels: int) -> Iterator[None]:
    """An image's rows replace what the embedding gives, and Qwen3-VL adds more after its first layers."""
    places = [model.get_input_embeddings()] if levels else []
    places += model.base_model.language_model.layers[: levels - 1] if levels > 1 else []
    with contextlib.ExitStack() as hooks:
        for level, place in enumerate(places):
            hooks.enter_context(place.register_forward_hook(lambda _, __, x, level=level: IMAGES(x, level)))
        yield


@contextlib.contextmanager
def _recurrences_replaced(model: nn.Module) -> Iterator[None]:
    """Each modeling file has its own copy of these functions. One that is renamed fails the proof."""
    files = {sys.modules.get(base.__module__) for part in model.modules() for base in type(part).__mro__}
    with contextlib.ExitStack() as patches:
        for file in filter(None, files):
            for name in STAND_INS.keys() & vars(file).keys():
                patches.enter_context(mock.patch.object(file, name, STAND_INS[name]))
        yield


@contextlib.contextmanager
def _distance_bias_replaced(model: nn.Module) -> Iterator[None]:
    """MPNet writes its attention out, and adds a learned bias for each pair of tokens to the scores."""

    def by_distance(encoder: Any, *_: Any) -> Tensor:
        buckets = encoder.relative_position_bucket(torch.arange(-_MPNET_REACH, _MPNET_REACH + 1))
        return encoder.relative_attention_bias(buckets).T

    def attend(
        layer: Any, x: Tensor, _mask: Any = None, position_bias: Any = None, **_: Any
    ) -> tuple[Tensor]:
        size = layer.attention_head_size
        heads = [part(x).unflatten(2, (-1, size)).transpose(1, 2) for part in (layer.q, layer.k, layer.v)]
        return (layer.o(ATTEND_BY_DISTANCE(*heads, position_bias, size**-0.5).flatten(2)),)

    stand_ins: dict[str, Any] = {
        "MPNetEncoder": ("compute_position_bias", by_distance),
        "MPNetSelfAttention": ("forward", attend),
    }
    with contextlib.ExitStack() as patches:
        for kind in {type(part) for part in model.modules() if type(part).__name__ in stand_ins}:
            patches.enter_context(mock.patch.object(kind, *stand_ins[kind.__name__]))
        yield


def _run_experts(experts: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    def project(rows: Tensor, name: str) -> Tensor:
        out = ROUTE(rows, ids, getattr(experts, name), experts.is_transposed)
        return out + getattr(experts, f"{name}_bias")[ids] if experts.has_bias else out

    inner = project(x[:, None], "gate_up_proj" if experts.has_gate else "up_proj")
    out = project(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), "down_proj")
    if experts.has_post_expert_norm:
        out = experts._apply_post_expert_norm(out.flatten(0, 1), ids.flatten()).view(out.shape)
    return (out * shares[..., None]).sum(1)


def freeze_rotary_tables(model: nn.Module, length: int) -> None:
    """Some RoPEs change with a sequence's length. They keep the values that they have at `length`."""
    for part in model.modules():
        kinds = getattr(part, "rope_type", None)
        by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
        if not list(part.children()) and {"longrope", "dynamic"} & set(by_layer_type.values()):
            inputs = (torch.zeros(1), torch.arange(length)[None])
            part.forward = _lookup({kind: part(*inputs, *filter(None, [kind])) for kind in by_layer_type})


def _lookup(tables: Mapping[str | None, Any]) -> Callable[..., Any]:
    def forward(_: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        if isinstance(found := tables[layer_type], Tensor):
            return found[0][position_ids]
        return tuple(table[0][position_ids] for table in found)

    return forward


Conversion = Callable[..., dict[str, Tensor]]


def conversions(model: Any, stored: Sequence[str]) -> Iterator[tuple[list[str], str | Conversion]]:
    """Groups of a checkpoint's tensors, each with its parameter's name or with what converts it."""
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    groups: dict[str, dict[str, str]] = {}
    for source in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(source, renamings, converters, model.base_model_prefix, state)
        if name not in state and source in state:
            name, pattern = source, None
        if pattern is None:
            yield [source], name
        elif name in state:
            groups.setdefault(name, {})[source] = pattern
    for name, patterns in groups.items():

        def convert(
            *tensors: Tensor, name: str = name, patterns: dict[str, str] = patterns
        ) -> dict[str, Tensor]:
            first = next(iter(patterns.values()))
            converter = copy.deepcopy(next(each for each in converters if first in each.source_patterns))
            for (source, pattern), tensor in zip(patterns.items(), tensors, strict=True):
                converter.add_tensor(name, source, pattern, lambda tensor=tensor: tensor)
            made = converter.convert(name, model=model, config=model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

        yield list(patterns), convert


def tied_weights(model: Any) -> dict[str, str]:
    """From each parameter that config.json ties, to the one whose values it takes."""
    return dict(model.all_tied_weights_keys)


def is_ignored(model: Any, stored_name: str) -> bool:
    """Whether Transformers leaves this tensor of a checkpoint unread without a word."""
    return any(re.search(pattern, stored_name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def parallel_styles(model: Any) -> dict[str, str]:
    """By the name of a module or a parameter."""
    plan = model.tp_plan or {}
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    return {name: plan[key] for name in names if (key := re.sub(r"\.\d+(?=\.|$)", ".*", name)) in plan}

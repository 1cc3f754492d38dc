"""From a config and the names of a checkpoint's tensors to a recipe."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from compilation import torch_internals
from compilation.cache.entry import checksum
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.models.hf_config import HFConfig
from model_executor.models.importer import finishing, raised
from model_executor.models.importer import transformers_internals as hf
from model_executor.models.importer.attention import mark_attention
from model_executor.models.importer.comparison import require_same_logits
from model_executor.models.importer.functions import raise_functions
from model_executor.models.importer.latent import raise_latent_attention
from model_executor.models.importer.matmuls import merge_linears, raise_linears
from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.pooling import PoolingAdapter
from model_executor.models.importer.program import Program, size_of
from model_executor.models.importer.proof import to_rows
from model_executor.models.importer.rope import raise_rotations
from model_executor.models.importer.tracing import trace
from model_executor.models.importer.weight_plan import plan_weights, shard_parameters
from model_executor.models.importer.writing import Writer
from model_executor.models.recipe.data import Recipe

logger = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length", "n_positions")
# For a config that has none of those.
_DEFAULT_LENGTH, _RECURRENT_LENGTH = 2048, 1 << 20


def import_model(
    checkpoint: Checkpoint,
    values: Mapping[str, Any],
    stored: Mapping[str, Sequence[int]],
    trust_remote_code: bool,
    ranks: int,
    rope_length: int | None,
    task: str = "generate",
    image_levels: int = 0,
) -> Recipe:
    """`rope_length` is for a RoPE that changes with the length: the length at which to fix it.

    `task` is generate, embed or classify. `image_levels` counts the places where an image's rows come in.
    """
    kind = hf.model_class(values) if task == "generate" else hf.pooling_class(values, task, checkpoint.name)
    named = ", ".join(values.get("architectures") or ["no architecture"])
    has_code = "AutoModelForCausalLM" in HFConfig(values, checkpoint.name).section("auto_map").values
    if kind is None and has_code and trust_remote_code:
        logger.warning("Running the code of %r itself, as trust_remote_code allows.", checkpoint.name)
        kind = hf.remote_class(values, checkpoint.folder)
    if kind is None:
        raise CheckpointError(
            f"{checkpoint.name!r} names {named} of the model_type {values.get('model_type')!r}, which is "
            f"neither built in nor a causal language model of Transformers {hf.VERSION}. "
            + (
                "It has code of its own: if you trust that, set trust_remote_code=True"
                if has_code
                else "A newer Transformers may have it"
            )
        )
    logger.info("Importing %s from Transformers.", kind.__name__)
    try:
        with torch_internals.quiet_fake_tensors(), hf.without_advice():
            return make_recipe(kind, values, stored, ranks, rope_length, task, image_levels)
    except Refusal as refusal:
        raise CheckpointError(f"{kind.__name__} cannot be imported: {refusal}") from refusal
    except CheckpointError:
        raise
    except Exception as error:  # New code may do what no step expects.
        raise CheckpointError(
            f"{kind.__name__} cannot be imported, as the importer fails with {type(error).__name__}: {error}"
        ) from error


@torch.inference_mode(False)
@torch.no_grad()
def make_recipe(
    kind: type,
    values: Mapping[str, Any],
    stored: Mapping[str, Sequence[int]],
    ranks: int,
    rope_length: int | None,
    task: str = "generate",
    image_levels: int = 0,
) -> Recipe:
    model = hf.build_without_weights(kind, values)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    context = rope_length or _context_length(model.config.get_text_config(decoder=True))
    adapter = None if task == "generate" else PoolingAdapter(model, task == "classify")
    context = adapter.context(context) if adapter else context
    hf.freeze_rotary_tables(model, context)
    splits = shard_parameters(model, ranks)

    with adapter.by_token() if adapter else hf.images_marked(model, image_levels):
        # Unlike one that generates, a model that pools is given its last token too.
        traced = trace(model, context + bool(adapter))
    context = mark_attention(traced, context, pools=bool(adapter))
    program = to_rows(traced)
    context = finishing.positions_in_tables(program, context)
    _raise(program, context, splits)
    require_same_logits(model, traced.tensors, program, context, adapter.mode if adapter else None)

    writer, encoder = Writer(program.token_ids, program.positions), None
    if adapter:
        (seam,) = program.calls(raised.pooled)
        head = finishing.Head(seam.args[0], seam, 0.0, adapter.has_head)
        is_causal = not any(site.args[-1].two_sided for site in program.calls(raised.attention))
        encoder = adapter.describe(is_causal, size_of(program.result))
    else:
        head = finishing.find_head(program)
    stages, projection = writer.stages(head.hidden), {} if adapter else writer.linear(head.projection)
    tail = writer.function(head.projection, program.result) if head.has_tail else None
    tied = {
        name: source for name, source in hf.tied_weights(model).items() if {name, source} & writer.weights
    }
    needed = writer.weights | tied.keys() | set(tied.values())
    renamed, pieces, idle = plan_weights(model, shapes, stored, needed)
    idle += [name for name in stored if adapter and hf.is_other_head(model, name)]
    own_files = (
        file for file in traced.source_files if not file.startswith(hf.FOLDER) and Path(file).is_file()
    )
    return Recipe(
        architecture=kind.__name__,
        context=context,
        hidden_size=size_of(head.hidden),
        bodies=writer.bodies,
        stages=stages,
        layer_starts=writer.layer_starts,
        row_shapes=writer.row_shapes,
        tables=writer.tables,
        head=projection,
        softcap=head.softcap,
        tail=tail,
        constants=writer.constants,
        shapes={name: shapes[name] for name in sorted(needed)},
        integers=sorted(name for name in writer.weights if not traced.tensors[name].is_floating_point()),
        splits=splits,
        tied=tied,
        renamed=renamed,
        pieces=pieces,
        idle=sorted({*idle, *(name for name in stored if hf.is_ignored(model, name))}),
        sources={file: checksum(Path(file).read_bytes()) for file in own_files},
        encoder=encoder,
    )


def _raise(program: Program, context: int, splits: Mapping[str, Any]) -> None:
    raise_linears(program)
    raise_functions(program)
    raise_rotations(program, context)
    raise_latent_attention(program)
    merge_linears(program, lambda names: len({splits.get(name) for name in names}) == 1)
    finishing.tidy_attention(program)
    finishing.sum_over_ranks(program, splits)
    if not any(map(program.calls, raised.MIXERS)):
        raise Refusal("no token sees another, so the trace has missed how the model mixes them")


def _context_length(config: Any) -> int:
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS)
    default = _RECURRENT_LENGTH if hf.has_only_recurrent_layers(config) else _DEFAULT_LENGTH
    length = next((each for each in lengths if isinstance(each, int) and each > 1), default)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn"):
        length = max(
            length, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length))
        )
    return length

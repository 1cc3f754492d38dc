"""From a PEFT folder to weights that are checked, sharded and packed, and only need copying into a slot."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from model_executor.config import RunnerConfig
from model_executor.layers.linear import Source
from model_executor.lora.folder import CONFIG_FILE, WEIGHTS_FILE, AdapterError, AdapterFiles
from model_executor.lora.layers import LoRALinear, Packed
from model_executor.lora.peft_config import PeftConfig
from model_executor.models.base import CausalLM
from model_executor.step import Adapter

# For each layer by its name, an entry for each of its sources.
AdapterWeights = dict[str, list[Packed | None]]

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# An adapter may have been made on the text model alone, or on a multimodal model around it.
_TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.")


def read_adapter(
    adapter: Adapter, model: CausalLM, layers: Mapping[str, LoRALinear], config: RunnerConfig
) -> AdapterWeights:
    files = AdapterFiles.read(adapter.path)
    if files.checksum() != adapter.checksum:
        raise AdapterError("its files changed while they were read; try again once they are written")
    peft = PeftConfig(files.config)
    try:
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in load(files.weights).items()}
    except SafetensorError as error:
        raise AdapterError(f"{WEIGHTS_FILE} is truncated or damaged ({error})") from None
    except KeyError as error:
        raise AdapterError(f"{WEIGHTS_FILE} has tensors of the unsupported type {error}") from None
    modules = {name.removesuffix(_DOWN).removesuffix(_UP) for name in tensors}
    absent = []

    def take(layer: LoRALinear, source: Source) -> Packed | None:
        usual = model.checkpoint_name(source.name, modules)
        spellings = (usual, *(prefix + source.name for prefix in _TEXT_PREFIXES))
        if (module := next((name for name in spellings if name in modules), None)) is None:
            absent.append(usual)
            return None
        pair = _take_pair(tensors, module, peft, config.lora.max_lora_rank, source, layer)
        return layer.pack(source, *pair)

    weights = {
        name: [take(layer, source) for source in layer.sources(name)] for name, layer in layers.items()
    }
    vision = model.spec.vision
    others = (name for name in tensors if not (vision and vision.owns(name)))
    if unused := sorted(name for name in others if model.needs(name) or "lm_head" in name):
        raise AdapterError(
            f"this model has no place for {unused[0]!r:.200}. Either the adapter is for another base "
            "model, or it changes more than attention and MLP projections, such as embeddings, experts "
            "or the projection of latent attention"
        )
    if not any(map(any, weights.values())):
        raise AdapterError(f"{WEIGHTS_FILE} has no weights for this model")
    if lacking := [module for module in absent if peft.surely_targets(module)]:
        raise AdapterError(
            f"it targets {lacking[0]} but has no weights for it, so it is for another base model"
        )
    peft.warn_of_another_base(config.model.model)
    return weights


def changes_tower(adapter: Adapter, model: CausalLM) -> bool:
    """One that was trained on text alone may have layers there too, which have stayed zero."""
    if (vision := model.spec.vision) is None:
        return False
    tensors = load(AdapterFiles.read(adapter.path).weights)
    return any(
        vision.owns(name.removeprefix(_PREFIX)) and not name.endswith(_DOWN) and bool(tensor.any())
        for name, tensor in tensors.items()
    )


def _take_pair(
    tensors: dict[str, Tensor],
    module: str,
    peft: PeftConfig,
    max_rank: int,
    source: Source,
    layer: LoRALinear,
) -> tuple[Tensor, Tensor]:
    down, up = (tensors.pop(module + suffix, None) for suffix in (_DOWN, _UP))
    if down is None or up is None:
        raise AdapterError(f"{module} needs both lora_A and lora_B")
    if not all(matrix.ndim == 2 and matrix.is_floating_point() and matrix.numel() for matrix in (down, up)):
        raise AdapterError(f"lora_A and lora_B of {module} must be matrices of floats")
    rank, inputs = len(down), layer.whole_shape[1]
    if rank > max_rank:
        raise AdapterError(f"{module} has the rank {rank}, above max_lora_rank={max_rank}; raise that option")
    if (down.shape[1], len(up)) != (inputs, source.out_features):
        raise AdapterError(
            f"it is for another base model: its {module} has {down.shape[1]} inputs and {len(up)} outputs, "
            f"and this model's has {inputs} and {source.out_features}"
        )
    if not rank == up.shape[1] == peft.rank(module):
        raise AdapterError(
            f"{CONFIG_FILE} gives {module} the rank {peft.rank(module)}, but its matrices have {rank} and "
            f"{up.shape[1]}"
        )
    dtype = layer.lora_up.dtype
    down, up = _narrowed(down.float(), up.float() * peft.scale(module), dtype)
    # A kernel may multiply other requests' zeros by these.
    if not (torch.isfinite(down).all() and torch.isfinite(up).all()):
        raise AdapterError(f"{module} has weights that are not finite in {dtype}")
    return down, up


def _narrowed(down: Tensor, up: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Where a rank's weights would overflow or vanish, a power of two moves to the other matrix."""
    limits, peaks = torch.finfo(dtype), torch.stack([down.abs().amax(1), up.abs().amax(0)])
    fits = ((peaks >= limits.tiny) & (peaks <= limits.max)).all(0)
    of_down, of_up = peaks.frexp().exponent
    factors = torch.where(fits, 1, 2.0 ** ((of_up - of_down) // 2))
    return (down * factors[:, None]).to(dtype), (up / factors).to(dtype)

"""What the runner needs from a model."""

from collections.abc import Collection, Container, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from compilation.ops.reference import softcap
from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.distributed.collectives import GATHER_VOCABULARY
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear
from model_executor.models.hf_config import HFConfig
from model_executor.models.spec import ModelSpec

if TYPE_CHECKING:
    from model_executor.models.vision.tower import Tower

_VISION = ("vision_tower.", "multi_modal_projector.")


class CausalLM(nn.Module):
    lm_head: Linear
    # What a checkpoint may put before our tensors' names, the usual one first.
    checkpoint_prefixes: tuple[str, ...] = ("model.",)
    # The names of each parameter and buffer that no `WeightedLayer` loads. The loader finds them.
    plain_tensors: Sequence[list[str]] = ()
    # Spares the loader its search for them.
    declares_every_tensor = False
    # The width of the rows that a pipeline stage after the first receives.
    received_features = 0
    # In a tuple, so that it is no submodule.
    uncut: tuple["CausalLM", ...] = ()

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__()
        self.spec = spec
        # The loader adds it, if the rows of images come into this stage of the model.
        self.image_encoder: Tower | None = None
        self.softcap = context.ops.kernel("softcap") if context.ops.backend == "cpu" else softcap

    @property
    def whole(self) -> "CausalLM":
        """Of a pipeline stage, the model with every layer's names and shapes but no weights."""
        return self.uncut[0] if self.uncut else self

    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        raise NotImplementedError

    def forward(self, batch: Batch, caches: list[LayerCache], received: Tensor | None = None) -> Tensor:
        """The final hidden state of every token. This is the part that is compiled.

        `caches` has an entry for each `StatefulLayer`, in module order. `received` is given only to a
        pipeline stage after the first, and is what the stage before has returned.
        """
        raise NotImplementedError

    def keep_stage(self, shard: ShardConfig) -> None:
        """Drops all that other pipeline stages hold, before matrices are allocated. The rest keeps its names.

        A model can be cut only if the class that defines its `forward` defines this too.
        """
        raise NotImplementedError

    def _keep_tables(self, shard: ShardConfig, embedding: str, norm: str) -> None:
        """For a model whose stages pass on one hidden state. A tied table is at both ends."""
        is_first, is_last = not shard.stage, shard.is_last_stage
        self.received_features = 0 if is_first else self.spec.hidden_size
        for name, is_used in (embedding, is_first), ("lm_head", is_last):
            if not (is_used or (self.spec.tie_embeddings and (is_first or is_last))):
                setattr(self, name, None)
        if not is_last:
            setattr(self, norm, nn.Identity())

    def logits(self, hidden: Tensor) -> Tensor:
        """Apart from `forward`, so that only rows that are sampled pay for it."""
        logits = self.lm_head(hidden)
        if self.lm_head.out_features < self.spec.vocab_size:
            logits = GATHER_VOCABULARY(logits, self.spec.vocab_size)
        logits = logits.float()
        cap = self.spec.logit_softcap
        return self.softcap(logits, cap) if cap else logits

    def rope_table(self) -> Tensor | None:
        """For M-RoPE. It ends in a spare row for each token of a step. A pipeline stage may have none."""
        raise NotImplementedError

    def checkpoint_name(self, name: str, stored: Collection[str]) -> str:
        """What the checkpoint calls our tensor `name`, given all the names that it stores."""
        found = {prefix + name for prefix in ("", *self.checkpoint_prefixes) if prefix + name in stored}
        if len(found) > 1:
            raise CheckpointError(f"one tensor is stored twice, as {' and '.join(sorted(found))}")
        if found:
            return found.pop()
        is_whole = name.startswith("lm_head.") or (self.spec.vision and self.spec.vision.owns(name))
        return name if is_whole else self.checkpoint_prefixes[0] + name

    def needs(self, stored_name: str) -> bool:
        """False for a tensor of the checkpoint that is right to leave unread."""
        is_head = stored_name == self.checkpoint_name("lm_head.weight", [stored_name])
        is_vision = stored_name.removeprefix("model.").startswith(_VISION)
        is_derived = stored_name.endswith("rotary_emb.inv_freq")
        return not (is_vision or is_derived or (self.spec.tie_embeddings and is_head))


def only(layers: nn.ModuleList, kept: Container[int]) -> nn.ModuleList:
    """Unlike a slice, it keeps each layer's number."""
    chosen = nn.ModuleList()
    for number, layer in enumerate(layers):
        if number in kept:
            chosen.add_module(str(number), layer)
    return chosen

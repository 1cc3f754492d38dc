"""Each family's way from the tower's states to rows of the text model.

A projector takes [patches, taps * hidden] of one tile, with the patches of a token side by side, and gives
[tokens, levels * the text model's hidden size].
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.layers.context import BuildContext
from model_executor.models.vision.parts import MLP, BareProjection, Name, Norm, Projection, Values
from model_executor.models.vision.spec import VisionSpec


def _last_norm(spec: VisionSpec, context: BuildContext) -> Norm:
    return Norm(Name(spec.tower_prefixes) / "post_layernorm", spec.hidden_size, spec.norm_eps, context)


class Idefics3Projector(nn.Module):
    def __init__(self, spec: VisionSpec, features: int, context: BuildContext) -> None:
        super().__init__()
        self.width, name = spec.hidden_size * spec.merge**2, Name(spec.projector_prefixes)
        self.norm = _last_norm(spec, context)
        self.linear = Projection([name / "modality_projection.proj"], [self.width], features, context, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.norm(x).view(-1, self.width))


class Gemma3Projector(nn.Module):
    def __init__(self, spec: VisionSpec, features: int, context: BuildContext) -> None:
        super().__init__()
        self.spec, name, size = spec, Name(spec.projector_prefixes), [spec.hidden_size]
        self.norm = _last_norm(spec, context)
        self.scale = Values(name / "mm_soft_emb_norm.weight", size, torch.float32, context)
        self.linear = BareProjection([name / "mm_input_projection_weight"], size, features, context, False)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.norm(x).unflatten(0, (-1, self.spec.merge**2)).float().mean(1)
        normed = F.rms_norm(pooled, pooled.shape[1:], 1 + self.scale.value, self.spec.norm_eps)
        return self.linear(normed.to(x.dtype))


class LlavaProjector(nn.Module):
    def __init__(self, spec: VisionSpec, features: int, context: BuildContext) -> None:
        super().__init__()
        self.first_row, name = int(spec.drops_first_row), Name(spec.projector_prefixes)
        names, sizes = (name / "linear_1", name / "linear_2"), (spec.hidden_size * len(spec.taps), features)
        self.mlp = MLP(names, (*sizes, features), spec.projector_activation, context, spec.projector_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x[self.first_row :])


class _Merger(nn.Module):
    def __init__(
        self, name: Name, spec: VisionSpec, features: int, norms_merged: bool, context: BuildContext
    ) -> None:
        super().__init__()
        self.width = width = spec.hidden_size * spec.merge**2
        self.norm_width = width if norms_merged else spec.hidden_size
        self.norm = Norm(name / "norm", self.norm_width, spec.norm_eps, context)
        self.mlp = MLP((name / "linear_fc1", name / "linear_fc2"), (width, width, features), "gelu", context)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.reshape(-1, self.norm_width)).view(-1, self.width))


class QwenProjector(nn.Module):
    def __init__(self, spec: VisionSpec, features: int, context: BuildContext) -> None:
        super().__init__()
        name = Name(spec.projector_prefixes)
        deep = [name / f"deepstack_merger_list.{index}" for index in range(len(spec.taps) - 1)]
        self.mergers = nn.ModuleList([_Merger(name / "merger", spec, features, False, context)])
        self.mergers.extend(_Merger(each, spec, features, True, context) for each in deep)

    def forward(self, x: Tensor) -> Tensor:
        states = x.chunk(len(self.mergers), dim=1)
        return torch.cat([merger(each) for merger, each in zip(self.mergers, states, strict=True)], dim=1)


PROJECTORS = {
    "idefics3": Idefics3Projector,
    "gemma3": Gemma3Projector,
    "llava": LlavaProjector,
    "qwen": QwenProjector,
}

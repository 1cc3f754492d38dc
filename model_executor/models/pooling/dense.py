"""The layers that sentence-transformers puts after pooling. They are small, and stay in fp32."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.models.pooling.spec import Dense


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class DenseLayer(nn.Module):
    def __init__(self, spec: Dense, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.linear = nn.Linear(spec.inputs, spec.outputs, spec.bias, device="meta")
        self.activation = getattr(nn, spec.activation)()
        self.residual: nn.Module | None = nn.Identity() if spec.residual else None
        if spec.residual and spec.inputs != spec.outputs:
            self.residual = nn.Linear(spec.inputs, spec.outputs, False, device="meta")
        safe = checkpoint.file(f"{spec.folder}/model.safetensors")
        if (path := safe or checkpoint.file(f"{spec.folder}/pytorch_model.bin")) is None:
            raise CheckpointError(f"{checkpoint.name!r} lacks {spec.folder}/model.safetensors")
        try:
            stored = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
            self.load_state_dict(
                {name: x.to(torch.float32, copy=True) for name, x in stored.items()}, assign=True
            )
        except Exception as error:  # Each format has errors of its own.
            raise CheckpointError(f"cannot load {path}: {error}") from error
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.activation(self.linear(x))
        return out if self.residual is None else out + self.residual(x)

"""Stand-ins for the convolutions and scans of Transformers, with its arguments. Each leaves one op."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.seams import CONV, SCAN, require_idle


def conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    require_idle("a convolution", others)
    if activation not in (None, "silu", "swish", "gelu", "relu"):
        raise Refusal(f"a convolution has the unknown activation {activation}")
    name = "silu" if activation == "swish" else activation or ""
    return CONV(hidden_states.transpose(1, 2), weight, bias, name, dilation).transpose(1, 2)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """The decay `g` is for each head, or in Kimi's form for each of its keys."""
    require_idle("the delta rule", others)
    log_decay, scale = g[..., None, None] if g.ndim == 3 else g[..., None], key.shape[-1] ** -0.5
    return SCAN(query, key, value, log_decay, beta, None, scale, use_qk_l2norm_in_kernel), None


def mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **others: Any,
) -> Tensor:
    """All channels are one head, in which each element decays at a rate of its own."""
    require_idle("a scan", others)
    x, dt, B, C = (each.transpose(1, 2)[:, :, None] for each in (hidden_states, dt, B, C))
    dt = _step_size(dt, delta_bias, delta_softplus)
    out = SCAN(C, B, x * dt, dt[..., None, :], None, A.T[None], 1.0, False)
    out = (out if D is None else out + x * D)[:, :, 0].transpose(1, 2)
    return out if z is None else out * F.silu(z)


def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **others: Any,
) -> Tensor:
    require_idle("a scan", others)
    dt = _step_size(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    out = SCAN(C, B, hidden_states * dt[..., None], (A * dt)[..., None, None], None, None, 1.0, False)
    return out if D is None else out + D[..., None] * hidden_states


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": conv,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba_selective_scan": mamba,
    "mamba2_chunk_scan": mamba2,
}

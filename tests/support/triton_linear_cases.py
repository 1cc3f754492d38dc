"""Inputs on which the Triton `fused_linear` must equal its reference, which is worked out in fp32."""

import torch

from compilation.ops import reference
from tests.support.kernel_cases import EPS, assert_result_matches, case, norm_weight


def linear_inputs(
    target, tokens, features, depth, parts=1, bias=False, norm="", activation="", residual=False, magnitude=1
):
    x = target.randn(tokens, depth + 16)[:, 16:].add_(0.5).mul_(magnitude)
    weight = target.randn(parts * features, depth) * (0.4 * depth**-0.5)
    options = {"activation": activation, "eps": EPS, "centered": "layer" in norm}
    if bias:
        options["bias"] = target.randn(parts * features) / 2
    if norm == "rms":
        options["norm"] = norm_weight(target, depth) * (3 if magnitude > 1000 else 1)
        weight /= options["norm"].mean()
    if norm == "layer":
        options["norm"], options["norm_bias"] = (1 + target.randn(2, depth) / 4).unbind()
    if residual:
        options["residual"] = target.randn(tokens, (features if activation else parts * features) + 16)[
            :, 16:
        ]
    return (x, weight, features), options


def check_fused_linear(target, **arguments):
    (x, weight, features), options = linear_inputs(target, **arguments)
    if x.is_cuda:  # The kernel reads weights while the one before it may still be running.
        torch.cuda.synchronize()
    actual = target.kernel("fused_linear")(x, weight, features, **options)
    wide = {name: each.float() if torch.is_tensor(each) else each for name, each in options.items()}
    assert_result_matches(actual, reference.fused_linear(x.float(), weight, features, **wide).to(x.dtype))


FUSIONS = {
    "plain": {"parts": 2, "bias": True},
    "norm": {"norm": "rms"},
    "norm_gate": {"norm": "rms", "parts": 2, "activation": "silu", "bias": True},
    "residual": {"residual": True},
    "layer_norm_gelu": {"norm": "layer", "activation": "gelu", "bias": True},
    "bare_layer_norm_relu2_residual": {"norm": "bare layer", "activation": "relu2", "residual": True},
    "norm_of_rows_that_nearly_overflow": {"norm": "rms", "magnitude": 12000},
    "eps_matters": {"norm": "rms", "magnitude": 0.003},
}
# One row, the tile of 16, and the way around cuBLAS.
LINEAR_CASES = [
    case(check_fused_linear, f"{name}-{tokens}", tokens=tokens, features=37, depth=depth, **fusion)
    for name, fusion in FUSIONS.items()
    for tokens, depth in [(1, 1100), (5, 300), (16, 512), (17, 72)]
]

"""What each op means, in plain PyTorch. Every kernel is tested against these.

T is the step's tokens, S its sequences and D the head size. Activations may be strided views whose last
dimension is dense; results are contiguous. Norm weights and rotary tables are fp32 on every device. A cache
has the shape [blocks, block_size, kv_heads, D], with strides that the attention backend chooses. Some
caches have a few more features than D; `cache` has those encodings, and `quantized` those of weights.

Functions that models trace avoid indexing syntax, which a CPU build of torch cannot run on fake CUDA tensors.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.bfloat import BFLOAT_BITS, as_multiplied, unpack_bfloat
from compilation.ops.cache import from_cache, to_cache
from compilation.ops.int16 import INT16_BITS, int16_linear
from compilation.ops.lora import add_lora
from compilation.ops.packing import count_parts, unpack_weight
from compilation.ops.quantized import (
    BLOCK,
    Coding,
    dequantize_weight,
    from_scaled_int8,
    from_words,
    rounded_rows,
    scaled,
    to_scaled_int8,
)

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu", "relu2")


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum, and the sum."""
    total = residual + x
    return rms_norm(total, weight, eps), total


def activate(x: Tensor, activation: str) -> Tensor:
    """Not an op, but a part of several."""
    if activation in ("relu", "relu2"):
        return x.relu() if activation == "relu" else x.relu().square()
    return (
        F.silu(x)
        if activation == "silu"
        else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    )


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """x is [T, gate | up]."""
    half = x.shape[-1] // 2
    gate, up = x.narrow(-1, 0, half), x.narrow(-1, half, half)
    return activate(gate, activation) * up


def rotary_embedding(
    x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool = False, offset: int = 0
) -> Tensor:
    """x is [T, heads, D]; cos_sin is [positions, cos | sin], as wide as the features that turn.

    Those start at `offset`. Each of their first half turns with its like in the second, or if `interleaved`
    with its neighbour.
    """
    half = cos_sin.shape[-1] // 2
    angles = cos_sin.index_select(0, positions).unsqueeze(1)
    cos, sin = angles.narrow(-1, 0, half), angles.narrow(-1, half, half)
    if interleaved:
        pairs = x.narrow(-1, offset, 2 * half).unflatten(-1, (half, 2))
        first, second = pairs.select(-1, 0), pairs.select(-1, 1)
    else:
        first, second = x.narrow(-1, offset, half), x.narrow(-1, offset + half, half)
    parts = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
    if interleaved:
        parts = [torch.stack(parts, dim=-1).flatten(-2)]
    if offset:
        parts.insert(0, x.narrow(-1, 0, offset))
    if (end := offset + 2 * half) < x.shape[-1]:
        parts.append(x.narrow(-1, end, x.shape[-1] - end))
    return torch.cat(parts, dim=-1)


def write_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    """key and value are [T, kv_heads, D]. An int64 slot is block * block_size + offset; -1 is padding."""
    real = slots >= 0
    block_size = key_cache.shape[1]
    blocks, offsets = slots[real] // block_size, slots[real] % block_size
    stored = to_cache(key[real], value[real], key_cache)
    key_cache[blocks, offsets], value_cache[blocks, offsets] = stored


def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    interleaved: bool = False,
    offset: int = 0,
) -> Tensor:
    """Normalises each head (given both weights), rotates, writes the cache, and returns the query."""
    if query_norm is not None and key_norm is not None:
        query, key = rms_norm(query, query_norm, eps), rms_norm(key, key_norm, eps)
    query, key = (rotary_embedding(x, positions, cos_sin, interleaved, offset) for x in (query, key))
    write_kv_cache(key, value, key_cache, value_cache, slots)
    return query


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    latent_query: Tensor | None = None,
    ahead: Tensor | None = None,
) -> None:
    """Causal attention of query [T, heads, D] over the cache, into the contiguous `out` [T, heads, value D].

    Sequence s owns rows query_starts[s]:query_starts[s + 1], which are the last of its seq_lens[s] cached
    tokens; block_tables is [S, max blocks]. All three are int32. A token sees `window` keys, itself included;
    0 turns the window or the softcap off. A sequence with no rows or no keys is padding. Its rows of `out`,
    and rows that nobody owns, are unspecified. Unused slots and table entries may hold anything, and so
    may those of blocks in which no row sees a key.

    With a `chunk`, a token sees only the keys of its own stretch of so many positions. `sinks` and `slopes`
    are fp32 [heads]. A sink is one more score, whose value is zero. A slope times a key's age is taken off
    its score.

    A `latent_query` [T, heads, value D] meets the values as the query meets the keys. Both products count.

    `ahead` is int32 [T or more]. A row also sees so many of the keys after its own, which are of this step.
    No row sees further than the next one of its sequence does.
    """
    block_size, kv_heads = key_cache.shape[1:3]
    starts = query_starts.tolist()
    out.zero_()
    for table, start, end, length in zip(block_tables, starts, starts[1:], seq_lens.tolist(), strict=False):
        if start == end or length == 0:
            continue
        position = length - (end - start)
        first = (
            max(position + 1 - (window or length), position - position % (chunk or length), 0) // block_size
        )
        blocks = table[first : -(-length // block_size)].long()
        key_positions = torch.arange(first * block_size, length, device=query.device)
        stored = [cache[blocks].flatten(0, 1)[: len(key_positions)] for cache in (key_cache, value_cache)]
        keys, values = from_cache(stored[0], stored[1], query.shape[2])
        for rows in torch.arange(start, end, device=query.device).split(256):  # bounds the scores' memory
            grouped = query[rows].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            if latent_query is not None:
                grouped = latent_query[rows].float().unflatten(1, (kv_heads, -1))
                scores += torch.einsum("qhgd,khd->hgqk", grouped, values) * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            positions = (rows + length - end)[:, None]
            age, reach = positions - key_positions, min(window or length, length)
            if slopes is not None:
                scores -= slopes.view(kv_heads, -1, 1, 1) * age
            least_age = 0 if ahead is None else -ahead[rows, None]
            scores.masked_fill_(
                (age < least_age) | (age >= reach) | (age > positions % (chunk or length)), -torch.inf
            )
            if sinks is not None:
                scores = torch.cat(
                    [scores, sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)], dim=-1
                )
            weights = scores.softmax(-1)[..., : len(keys)]
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(out.dtype)


def softcap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The largest of the last dimension, in falling order, and their indices. The lower index wins a tie."""
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values.narrow(-1, 0, k).contiguous(), indices.narrow(-1, 0, k).contiguous()


def routed_linear(
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    features: int,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
    quantize: bool = False,
) -> Tensor:
    """[T, k, features]: each row of x [T, 1 or k, K] times its expert's matrix, by the int64 `ids` [T, k].

    The weight is [E, features, K], or a stack of one-part packed or quantized ones. A row of zeros may have
    the id -1. `quantize` rounds the rows to int8.
    """
    x = rounded_rows(x).to(x.dtype) if quantize else x
    x, out = as_multiplied(x, bits, group).expand(-1, ids.shape[1], -1), x.new_empty(*ids.shape, features)
    for expert in ids.unique().tolist():
        if bits:
            matrix = _expert_matrix(weight, scales, expert, features, x.shape[2], bits, group)
        else:
            matrix = weight[expert] if weight.ndim == 3 else unpack_weight(weight[expert], features)
        out[ids == expert] = F.linear(x[ids == expert].float(), matrix.float()).to(x.dtype)
    return out


def _expert_matrix(weight: Tensor, scales: Tensor | None, expert: int, *layout: int) -> Tensor:
    return dequantize_weight(weight[expert], None if scales is None else scales[expert], *layout)


def table_rows(table: Tensor, ids: Tensor) -> Tensor:
    """An embedding's lookup, in fp32."""
    return F.embedding(ids, table).float()


def packed_rows(weight: Tensor, features: Tensor) -> Tensor:
    """Rows of a one-part packed weight in fp32, so that a tied embedding needs no second copy."""
    return unpack_weight(weight, weight.shape[1] * weight.shape[3])[features].float()


def quantize_activations(x: Tensor) -> Tensor:
    """x [T, K], padded with zeros to whole blocks, as int8 [T, blocks, BLOCK + 4]: codes, then a scale."""
    return to_scaled_int8(F.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)))


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    part_features: int,
    bits: int,
    group: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    """x is [T, K], or from `quantize_activations` for an fp32 result.

    Given fp32 `input_scales` [parts, K], each part of the weight reads x [T, K] times its own.
    """
    if input_scales is not None:
        inputs = [(x * factors).to(x.dtype) for factors in input_scales]
        return _by_part(inputs, weight, scales, bias, part_features, bits, group)
    wide = from_scaled_int8(x).flatten(1) if x.dtype == torch.int8 else x.float()
    wide = rounded_rows(wide, fp8=True) if Coding.of(bits).fp8_rows else wide
    matrix = dequantize_weight(weight, scales, part_features, wide.shape[1], bits, group)
    out = F.linear(wide, matrix, None if bias is None else bias.float())
    return out if x.dtype == torch.int8 else out.to(x.dtype)


def _by_part(
    inputs: list[Tensor],
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    features: int,
    bits: int,
    group: int,
) -> Tensor:
    biases = [None] * len(inputs) if bias is None else bias.chunk(len(inputs))
    parts = zip(inputs, weight.split(1), scales.split(1), biases, strict=True)
    return torch.cat([quantized_linear(*part, features, bits, group) for part in parts], dim=1)


def fused_linear(
    x: Tensor,
    weight: Tensor,
    part_features: int,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
    norm: Tensor | None = None,
    eps: float = 0.0,
    centered: bool = False,
    norm_bias: Tensor | None = None,
    quantize: bool = False,
    activation: str = "",
    residual: Tensor | None = None,
    needed: Tensor | None = None,
    tuning: Sequence[int] | None = None,
    input_scales: Tensor | None = None,
    slots: Tensor | None = None,
    ranks: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    widths: Sequence[int] | None = None,
) -> Tensor:
    """A linear layer, with the work around it. `packing`, `bfloat`, `int16` and `quantized` have layouts.

    The norm is RMSNorm, or if `centered` LayerNorm, whose weight and `norm_bias` are both optional. A weight
    of two parts makes the `activation` a gate; with one part it acts alone.

    Rows that are false in `needed` [T or more] come out as zeros. `tuning` changes no result. The arguments
    from `slots` on are those of `add_lora`, which reads the rows after the norm.
    """
    if centered:
        x = F.layer_norm(x, x.shape[1:], norm, norm_bias, eps)
    elif norm is not None:
        x = rms_norm(x, norm, eps)
    rounded = quantize_activations if quantize else torch.clone
    if bits in BFLOAT_BITS:
        matrix = unpack_bfloat(weight, scales, part_features, x.shape[1])
        out = F.linear(as_multiplied(x, bits, group), matrix.float(), bias)
    elif weight.ndim == 2:
        out = F.linear(x, weight.to(x.dtype), bias)
    elif scales is None:
        out = F.linear(x, unpack_weight(weight, part_features).float(), bias)
    elif bits == INT16_BITS:
        out = int16_linear(x, weight, scales, part_features, bias, group)
    elif input_scales is None:
        out = quantized_linear(rounded(x), weight, scales, bias, part_features, bits, group)
    else:
        inputs = [rounded(x * factors) for factors in input_scales]
        out = _by_part(inputs, weight, scales, bias, part_features, bits, group)
    if slots is not None:
        assert ranks is not None and down is not None and up is not None and widths is not None
        out = add_lora(out, x, slots, ranks, down, up, list(widths))
    if activation:
        out = (activate if count_parts(weight, part_features) == 1 else gated_activation)(out, activation)
    out = out if residual is None else residual + out
    return out if needed is None else torch.where(needed[: len(out), None], out, 0)


def quantized_rows(
    weight: Tensor, scales: Tensor | None, features: Tensor, depth: int, bits: int, group: int
) -> Tensor:
    """As `packed_rows`, of a bf16 or quantized weight with `depth` inputs."""
    panels, columns = features // weight.shape[3], features % weight.shape[3]
    if bits in BFLOAT_BITS:
        needed, places = panels.unique(return_inverse=True)
        spill, width = None if scales is None else scales[:, needed], weight.shape[3]
        return unpack_bfloat(weight[:, needed], spill, len(needed) * width, depth)[
            places * width + columns
        ].float()
    assert scales is not None
    return scaled(
        from_words(weight[0, panels, :, columns], bits), scales[0, panels, :, columns], depth, group, bits
    )


def quantized_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    inner: int,
    bits: int,
    group: int,
    top_k: int,
    renormalize: bool,
    activation: str,
    down_bits: int = 0,
    down_group: int = 0,
    quantize: bool = False,
) -> Tensor:
    """As `mixture_of_experts`, over bf16 or quantized stacks with `inner` features between them.

    By default, `down` has the same bits and group. `quantize` rounds the rows of both matmuls to int8.
    """
    hidden = x.shape[1]

    def matrices(expert: int) -> tuple[Tensor, Tensor]:
        return (
            _expert_matrix(gate_up, gate_up_scales, expert, inner, hidden, bits, group),
            _expert_matrix(down, down_scales, expert, hidden, inner, down_bits or bits, down_group or group),
        )

    return _mix(
        x,
        router_logits,
        matrices,
        top_k,
        renormalize,
        activation,
        rounded_rows if quantize else lambda rows: as_multiplied(rows, bits, group),
    )


def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    renormalize: bool,
    activation: str,
) -> Tensor:
    """For each row of x [T, H], sums the gated MLPs of the `top_k` experts with the largest logits [T, E].

    A tie goes to the lower index. An expert counts by its softmax share: among the chosen with `renormalize`,
    else among all. gate_up is [E, gate | up, H] and down is [E, H, I], or each is a stack of packed weights.
    """

    def matrices(expert: int) -> tuple[Tensor, Tensor]:
        first, second = gate_up[expert], down[expert]
        if second.ndim == 2:
            return first, second
        return unpack_weight(first, second.shape[2]), unpack_weight(second, x.shape[1])

    return _mix(x, router_logits, matrices, top_k, renormalize, activation)


def _mix(
    x: Tensor,
    router_logits: Tensor,
    matrices: Callable[[int], tuple[Tensor, Tensor]],
    top_k: int,
    renormalize: bool,
    activation: str,
    rounded: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Tensor:
    chosen = router_logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    shares = router_logits.float().softmax(-1).gather(1, chosen)
    if renormalize:
        shares = shares / shares.sum(-1, keepdim=True)
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        first, second = matrices(expert)
        rows, ranks = torch.where(chosen == expert)
        inner = gated_activation(F.linear(rounded(x[rows].float()), first.float()), activation)
        out[rows] += F.linear(rounded(inner), second.float()) * shares[rows, ranks, None]
    return out.to(x.dtype)

"""A stand-in for the paged attention of flash-attn 2.8, in plain PyTorch on CPU tensors.

It raises where the library raises, and gives NaN where the library leaves memory unwritten or silently skips
work. Like the library, it never reads a tensor on the host, so it can run inside a captured graph. Arguments
that it does not model are absent, and those after them are keyword-only.
"""

import torch

__version__ = "2.8.3"

PAGE_MULTIPLE = 256


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    block_table,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    batch = len(cu_seqlens_q) - 1
    _require(q.dim() == 3, "q must be (total_q, heads, head_size)")
    _require(type(max_seqlen_q) is int and type(max_seqlen_k) is int, "max_seqlen_q and _k must be ints")
    _check_tensors(q, k, v, block_table, batch)
    _check_lengths("cu_seqlens_q", cu_seqlens_q, batch + 1)
    _check_lengths("cu_seqlens_k", cu_seqlens_k, batch + 1)
    if max_seqlen_q == 1 and q.shape[1] > k.shape[2] and max(window_size) < 0:
        # A shortcut for grouped decode: the library reshapes q by the batch size and drops cu_seqlens_q.
        _require(len(q) == batch, f"q has {len(q)} rows, which is invalid for a batch of {batch}")
        cu_seqlens_q = torch.arange(batch + 1)
    if max_seqlen_k == 0:
        return torch.zeros_like(q)

    window = _window(causal, window_size, max_seqlen_k)
    out = torch.full(q.shape, torch.nan, dtype=q.dtype)
    for index in range(batch):
        rows = torch.arange(len(q)) - cu_seqlens_q[index]
        queries = cu_seqlens_q[index + 1] - cu_seqlens_q[index]
        keys = cu_seqlens_k[index + 1] - cu_seqlens_k[index]
        result = _attend(
            q,
            rows + keys - queries,
            k,
            v,
            block_table[index],
            keys,
            softmax_scale,
            window,
            softcap,
            alibi_slopes,
        )
        computed = (rows >= 0) & (rows < queries) & (rows < max_seqlen_q) & (keys <= max_seqlen_k)
        out = torch.where(computed[:, None, None], result, out)
    return out


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    block_table,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    _require(q.dim() == 4, "q must be (batch, seqlen_q, heads, head_size)")
    batch, queries = q.shape[:2]
    _check_tensors(q, k_cache, v_cache, block_table, batch)
    _check_lengths("cache_seqlens", cache_seqlens, batch)
    window = _window(causal, window_size, block_table.shape[1] * k_cache.shape[1])
    rows = torch.arange(queries) - queries
    return torch.stack(
        [
            _attend(
                query,
                rows + keys,
                k_cache,
                v_cache,
                table,
                keys,
                softmax_scale,
                window,
                softcap,
                alibi_slopes,
            )
            for query, table, keys in zip(q, block_table, cache_seqlens, strict=True)
        ]
    )


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_tensors(q, k, v, block_table, batch):
    heads, head_size = q.shape[-2:]
    _require(q.device.type == "cpu", "this is a stand-in for flash-attn, and runs on CPU tensors only")
    _require(batch > 0, "the batch must not be empty")
    _require(q.dtype in (torch.float16, torch.bfloat16), "q must be fp16 or bf16")
    _require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    _require(all(x.stride(-1) == 1 for x in (q, k, v, block_table)), "every last stride must be 1")
    _require(k.dim() == 4 and k.shape == v.shape, "k and v must be (pages, page_size, kv_heads, head_size)")
    _require(k.shape[3] == head_size, "q and k must have one head size")
    _require(k.shape[1] % PAGE_MULTIPLE == 0, f"the page size must be a multiple of {PAGE_MULTIPLE}")
    _require(heads % k.shape[2] == 0, "the KV heads must divide the query heads")
    _require(head_size <= 256, "the head size must be at most 256")
    # The library takes it, at a cost that no engine can pay.
    _require(
        head_size % 8 == 0, "a head size that is not a multiple of 8 copies the whole cache in each call"
    )
    _require(block_table.dtype == torch.int32, "block_table must be int32")
    _require(block_table.dim() == 2 and len(block_table) == batch, "block_table must have a row per sequence")


def _check_lengths(name, lengths, count):
    _require(lengths.dtype == torch.int32, f"{name} must be int32")
    _require(
        lengths.shape == (count,) and lengths.is_contiguous(), f"{name} must be contiguous, of size {count}"
    )


def _window(causal, window_size, max_seqlen_k):
    """How far a query sees to each side. A side that reaches max_seqlen_k is dropped."""
    left, right = (torch.inf if side < 0 or side >= max_seqlen_k else side for side in window_size)
    return left, 0 if causal else right


def _attend(q, positions, k, v, table, length, scale, window, softcap, slopes):
    """Rows q [rows, heads, D], at `positions`, over the first `length` keys of one sequence."""
    page_size, kv_heads, head_size = k.shape[1:]
    key_positions = torch.arange(len(table) * page_size)
    cached = key_positions < length
    pages = torch.where(cached[::page_size], table, 0)
    keys, values = (
        torch.where(cached[:, None, None], x.index_select(0, pages).flatten(0, 1).float(), 0) for x in (k, v)
    )
    scores = torch.einsum("qhgd,khd->hgqk", q.float().unflatten(1, (kv_heads, -1)), keys)
    scores = scores * (head_size**-0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = key_positions - positions[:, None]
    if slopes is not None:
        _require(slopes.dtype == torch.float32, "alibi_slopes must be fp32")
        _require(slopes.shape == q.shape[1:2] and slopes.stride() == (1,), "alibi_slopes must be (heads,)")
        scores = scores - slopes.view(kv_heads, -1, 1, 1) * ahead.abs()
    visible = cached & (ahead >= -window[0]) & (ahead <= window[1])
    # A row that sees no key gives zeros.
    weights = torch.where(visible, torch.where(visible, scores, -torch.inf).softmax(-1), 0)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(q.dtype)

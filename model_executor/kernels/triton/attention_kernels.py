# mypy: allow-untyped-defs
"""Paged attention on the device. `attention.py` chooses the tiles and launches these.

For one KV head, a sequence's queries form a matrix with a row for each (token, head of the group). A program
takes one tile of those rows and one split of the keys that they see, so a key is loaded once for the whole
group, whatever its size. Scores are kept in base 2.
"""

import triton
import triton.language as tl

from model_executor.kernels.triton.scaled_int8 import from_fp8_bits, scale_address

LOG2_E = tl.constexpr(1.4426950408889634)
# The maximum and the log-sum of a row that has seen no key. Finite, as -inf minus -inf would be NaN.
NO_KEYS = tl.constexpr(-1e30)
SEARCH_WIDTH = tl.constexpr(256)
FLOAT16_MAX = tl.constexpr(65504.0)
# Which sequences a launch takes: all, those with one new token, or those with more.
EVERY, DECODING, PREFILLING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _first_tile(query_start, sequence, GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr):
    """Numbers the tiles without a prefix sum, by granting each sequence the most rows it can leave unused."""
    return (query_start * GROUP + sequence * SLACK) // ROWS


@triton.jit
def _find_sequence(
    tile, query_starts, sequences, GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr
):
    """The last sequence that starts at or before `tile`. One wide load beats a binary search's chain."""
    sequence = 0
    for first in range(1, sequences, SEARCH_WIDTH):
        candidates = first + tl.arange(0, SEARCH_WIDTH)
        exists = candidates < sequences
        first_tiles = _first_tile(
            tl.load(query_starts + candidates, exists, 0), candidates, GROUP, ROWS, SLACK
        )
        sequence += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
    return sequence


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW > 0 else 0
    if CHUNK > 0:
        first = tl.maximum(first, position // CHUNK * CHUNK)
    return first


@triton.jit
def _converted(stored, DTYPE: tl.constexpr):
    """Loses nothing: a cache holds 8-bit codes, or what were activations of this type."""
    if stored.dtype.is_uint8():
        stored = from_fp8_bits(stored)
    elif stored.dtype.is_bf16() and DTYPE.is_fp16():  # the largest fp16 values round up out of its range
        stored = tl.clamp(stored.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX)
    elif stored.dtype != DTYPE:
        stored = stored.to(tl.float32)
    return stored.to(DTYPE)


@triton.jit
def _attend(
    queries,
    latent_queries,
    positions,
    last_seen,
    peak,
    slopes,
    head_keys,
    head_values,
    table,
    key_start,
    key_end,
    common_start,
    common_end,
    scale,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    D: tl.constexpr,
    VALUE_D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_FEATURES: tl.constexpr,
):
    """Online softmax over keys key_start:key_end. Returns each row's result and log-sum of weights.

    A row starts with one score, `peak`, whose value is zero: its sink, or NO_KEYS, which any key outweighs.
    Every row sees the keys common_start:common_end, so tiles within those need no mask.
    """
    features = tl.arange(0, queries.shape[1])[None, :]
    value_features = tl.arange(0, VALUE_FEATURES)[None, :]
    total = tl.full(positions.shape, 1.0, tl.float32)
    weighted = tl.zeros([queries.shape[0], VALUE_FEATURES], tl.float32)
    for first_key in range(key_start, key_end, KEYS):
        key_positions = first_key + tl.arange(0, KEYS)
        # Nothing past key_end is loaded: a weight of zero would not cancel a NaN.
        cached = key_positions < key_end
        blocks = tl.load(table + key_positions // BLOCK_SIZE, cached, 0)
        slots = blocks.to(tl.int64) * BLOCK_SIZE + key_positions % BLOCK_SIZE
        key_starts, value_starts = slots * KEY_STRIDE, slots * VALUE_STRIDE
        offsets, inside = key_starts[:, None] + features, cached[:, None] & (features < D)
        keys = _converted(tl.load(head_keys + offsets, inside, 0.0), queries.dtype)
        offsets, inside = value_starts[:, None] + value_features, cached[:, None] & (value_features < VALUE_D)
        values = tl.load(head_values + offsets, inside, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if head_keys.dtype.element_ty.is_int():
            scores *= tl.load(scale_address(head_keys + key_starts, D), cached, 0.0)[None, :]
            if values.dtype.is_uint8():
                values = from_fp8_bits(values)
            # Not folded into the weights, which would then underflow in fp16.
            values = (
                values * tl.load(scale_address(head_values + value_starts, VALUE_D), cached, 0.0)[:, None]
            )
        values = _converted(values, queries.dtype)
        if latent_queries is not None:
            scores = tl.dot(latent_queries, tl.trans(values), scores, input_precision="ieee")
        if SOFTCAP > 0:
            tanh = 1 - 2 / (1 + tl.exp2(scores * (scale * (2 * LOG2_E / SOFTCAP))))
            scores = tanh * (SOFTCAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if slopes is not None:
            scores -= slopes[:, None] * (positions[:, None] - key_positions[None, :])
        if (first_key < common_start) | (first_key + KEYS > common_end):
            # A split is whole tiles of keys, so whatever lies past key_end is also in every row's future.
            visible = key_positions[None, :] <= last_seen[:, None]
            if WINDOW > 0:
                visible &= key_positions[None, :] > positions[:, None] - WINDOW
            if CHUNK > 0:
                visible &= key_positions[None, :] >= positions[:, None] // CHUNK * CHUNK
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted * (1 / total)[:, None], peak + tl.log2(total)


# The metadata may be slices of one buffer, aligned differently at each batch size.
@triton.jit(
    do_not_specialize=["block_tables", "query_starts", "seq_lens", "table_stride", "sequences", "takes"]
)
def attention_kernel(
    query,
    key_cache,
    value_cache,
    block_tables,
    query_starts,
    seq_lens,
    sinks,
    slopes,
    latent_query,
    ahead,
    out,
    partials,
    log_sums,
    token_stride,
    head_stride,
    table_stride,
    sequences,
    takes,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    VALUE_D: tl.constexpr,
    STORED: tl.constexpr,
    VALUE_STORED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    SLACK: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    VALUE_FEATURES: tl.constexpr,
):
    """The grid is (tiles * KV_HEADS, splits). One split writes `out`; more write partials for the merge.

    A launch that `takes` only decoding sequences has its tiles and partials by sequence, and not by token.
    """
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if takes == DECODING:
        sequence = tile // ((GROUP + ROWS - 1) // ROWS)
    else:
        sequence = _find_sequence(tile, query_starts, sequences, GROUP, ROWS, SLACK)
    query_start = tl.load(query_starts + sequence)
    new_tokens = tl.load(query_starts + sequence + 1) - query_start
    past_tokens = tl.load(seq_lens + sequence) - new_tokens

    # Later rows see more keys, so they go first and the short tiles fill the tail of the launch.
    if takes == DECODING:
        tiles_before = tile % ((GROUP + ROWS - 1) // ROWS)
    else:
        tiles_before = tile - _first_tile(query_start, sequence, GROUP, ROWS, SLACK)
    first_row = (tl.cdiv(new_tokens * GROUP, ROWS) - 1 - tiles_before) * ROWS
    if (first_row < 0) | (takes == tl.where(new_tokens == 1, PREFILLING, DECODING)):
        return
    last_row = tl.minimum(first_row + ROWS, new_tokens * GROUP) - 1
    rows = first_row + tl.arange(0, ROWS)
    tokens = (query_start + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    features = tl.arange(0, FEATURES)[None, :]
    inside = (rows <= last_row)[:, None] & (features < D)
    queries = tl.load(query + (tokens * token_stride + heads * head_stride)[:, None] + features, inside, 0.0)
    if latent_query is not None:
        latent = tl.arange(0, VALUE_FEATURES)[None, :]
        offsets = ((tokens * (KV_HEADS * GROUP) + heads) * VALUE_D)[:, None] + latent
        latent_queries = tl.load(
            latent_query + offsets, (rows <= last_row)[:, None] & (latent < VALUE_D), 0.0
        )
    else:
        latent_queries = None
    peak = tl.full([ROWS], NO_KEYS, tl.float32)
    if sinks is not None:  # only one split may count them
        peak = tl.maximum(peak, tl.load(sinks + heads, split == 0, NO_KEYS) * LOG2_E)
    if slopes is not None:
        slopes = tl.load(slopes + heads) * LOG2_E

    # The splits share the keys that are really there, so one captured grid suits every length.
    # Blocks before seen_start may have been freed, so not even their table entries are read.
    first_position, last_position = past_tokens + first_row // GROUP, past_tokens + last_row // GROUP
    seen_start, seen_end = _first_seen(first_position, WINDOW, CHUNK), last_position + 1
    positions = past_tokens + rows // GROUP
    last_seen = positions
    if ahead is not None:
        last_seen += tl.load(ahead + tokens, rows <= last_row, 0)
        seen_end += tl.load(ahead + query_start + last_row // GROUP)
        seen_end = tl.minimum(seen_end, past_tokens + new_tokens)
    keys_per_split = tl.cdiv(seen_end - seen_start, splits * KEYS) * KEYS
    key_start = seen_start + split * keys_per_split
    key_end = tl.minimum(key_start + keys_per_split, seen_end)
    result, log_sum = _attend(
        queries,
        latent_queries,
        positions,
        last_seen,
        peak,
        slopes,
        key_cache + kv_head * STORED,
        value_cache + kv_head * VALUE_STORED,
        block_tables + sequence.to(tl.int64) * table_stride,
        key_start,
        key_end,
        _first_seen(last_position, WINDOW, CHUNK),
        first_position + 1,
        scale,
        KV_HEADS * STORED,
        KV_HEADS * VALUE_STORED,
        D,
        VALUE_D,
        BLOCK_SIZE,
        WINDOW,
        SOFTCAP,
        CHUNK,
        KEYS,
        VALUE_FEATURES,
    )

    out_rows = tokens * (KV_HEADS * GROUP) + heads
    features = tl.arange(0, VALUE_FEATURES)[None, :]
    inside = (rows <= last_row)[:, None] & (features < VALUE_D)
    if splits == 1:
        tl.store(out + out_rows[:, None] * VALUE_D + features, result, inside)
    else:
        owners = tl.where(takes == DECODING, sequence, tokens)
        partial_rows = (owners * (KV_HEADS * GROUP) + heads) * splits + split
        tl.store(log_sums + partial_rows, log_sum, rows <= last_row)
        tl.store(
            partials + partial_rows[:, None] * VALUE_D + features, result, inside & (key_start < key_end)
        )


@triton.jit(do_not_specialize=["query_starts", "splits", "takes"])
def merge_splits_kernel(
    partials,
    log_sums,
    out,
    query_starts,
    splits,
    takes,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    FEATURES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """A program averages the splits of one head of one token, each weighted by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    token = row // HEADS
    if takes == DECODING:
        query_end = tl.load(query_starts + token + 1)
        token = tl.load(query_starts + token).to(tl.int64)
        if query_end - token != 1:
            return
    split = tl.arange(0, MAX_SPLITS)
    features = tl.arange(0, FEATURES)
    partial_rows = row * splits + split
    log_sum = tl.load(log_sums + partial_rows, split < splits, NO_KEYS)
    # A split without keys wrote no result.
    written = (log_sum != NO_KEYS)[:, None] & (features < D)[None, :]
    results = tl.load(partials + partial_rows[:, None] * D + features[None, :], written, 0.0)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(results * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + (token * HEADS + row % HEADS) * D + features, merged, features < D)

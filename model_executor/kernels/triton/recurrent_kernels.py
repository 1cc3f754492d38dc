# mypy: allow-untyped-defs
"""The kernels of `compilation.ops.recurrent`. A sequence's programs also do those that go on from it."""

import triton
import triton.language as tl

from compilation.ops import recurrent
from model_executor.kernels.triton.activation import activate

_GO_ON, _NORM_EPS = tl.constexpr(recurrent.GO_ON), tl.constexpr(recurrent.NORM_EPS)
# They change with the batch, which must not compile another kernel.
_STEP = ["read_slots", "write_slots", "query_starts", "seq_lens", "sequences"]


@triton.jit
def _run(read_slots, query_starts, seq_lens, sequences):
    """This program's rows, which may be none, and the slot that it starts from or a negative number."""
    sequence = tl.program_id(0)
    slot, start, after = tl.load(read_slots + sequence), tl.load(query_starts + sequence), sequence + 1
    while tl.load(read_slots + after, after < sequences, 0) == _GO_ON:
        after += 1
    is_idle = (slot == _GO_ON) | (tl.load(seq_lens + sequence) == 0)
    end = tl.where(is_idle, start, tl.load(query_starts + after))
    return start.to(tl.int64), end.to(tl.int64), tl.where(is_idle, -1, slot).to(tl.int64)


@triton.jit
def _rows_to_write(write_slots, first, end, COUNT: tl.constexpr):
    """How many rows from `first` on it takes to reach one that writes a slot, or else at most COUNT."""
    rows = tl.arange(0, COUNT)
    stops = (tl.load(write_slots + first + rows, first + rows < end, -1) >= 0) | (first + rows + 1 >= end)
    return tl.min(tl.where(stops, rows + 1, COUNT))


@triton.jit(do_not_specialize=_STEP)
def conv_kernel(
    x, x_stride, taps, bias, history, read_slots, write_slots, query_starts, seq_lens, out, sequences,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, DILATION: tl.constexpr, KEPT: tl.constexpr,
    KEPT_TILE: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Only the first program along the rows touches the history, which it may overwrite."""
    start, end, slot = _run(read_slots, query_starts, seq_lens, sequences)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside, before = channels < CHANNELS, history + slot * (KEPT * CHANNELS) + channels
    first = start + tl.program_id(2) * ROWS
    while first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        wanted, total = inside & (rows < end), tl.zeros([ROWS, TILE], tl.float32)
        for tap in tl.static_range(WIDTH):
            source = rows - (WIDTH - 1 - tap) * DILATION
            inputs = tl.load(x + source * x_stride + channels, wanted & (source >= start), 0.0).to(tl.float32)
            inputs += tl.load(
                before + (source - start + KEPT) * CHANNELS, wanted & (source < start) & (slot >= 0), 0.0
            )
            total += inputs * tl.load(taps + tap * CHANNELS + channels, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
        if ACTIVATION != "":
            total = activate(total, ACTIVATION)
        tl.store(out + rows * CHANNELS + channels, total, wanted)
        first += tl.num_programs(2) * ROWS

    if tl.program_id(2) == 0:
        places = tl.arange(0, KEPT_TILE)[:, None]
        kept = inside & (places < KEPT)
        old = tl.load(before + places * CHANNELS, kept & (slot >= 0), 0.0)
        tl.debug_barrier()
        done = start
        while done < end:
            done += _rows_to_write(write_slots, done, end, 256)
            target = tl.load(write_slots + done - 1)
            if target >= 0:
                rows_kept = done - KEPT + places
                newest = tl.load(x + rows_kept * x_stride + channels, kept & (rows_kept >= start), 0.0).to(
                    tl.float32
                )
                for place in tl.static_range(KEPT):
                    row = tl.sum(tl.where(places == place, old, 0.0), 0)[None, :]
                    newest = tl.where(rows_kept - start + KEPT == place, row, newest)
                tl.store(history + (target * KEPT + places) * CHANNELS + channels, newest, kept)


@triton.jit
def _unit_factor(x, NORMALIZE: tl.constexpr, AXIS: tl.constexpr):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS, keep_dims=True) + _NORM_EPS) if NORMALIZE else 1.0


@triton.jit(do_not_specialize=_STEP)
def scan_kernel(
    query, query_token_stride, query_head_stride, key, key_token_stride, key_head_stride,
    value, value_token_stride, value_head_stride, log_decay, beta,
    states, read_slots, write_slots, query_starts, seq_lens, out, sequences, scale, rates,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr,
    NORMALIZE: tl.constexpr, COLUMNS: tl.constexpr, BY_KEY: tl.constexpr, BY_VALUE: tl.constexpr,
):  # fmt: skip
    """Token by token, with some columns of a head's state in registers."""
    row, end, slot = _run(read_slots, query_starts, seq_lens, sequences)
    head, group = tl.program_id(1), tl.program_id(1) // (HEADS // GROUPS)
    keys, columns = tl.arange(0, KEYS)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, places = (keys < K) & (columns < V), (head * K + keys) * V + columns
    state = tl.load(states + slot * (HEADS * K * V) + places, inside & (slot >= 0), 0.0)
    if rates is not None:
        own_rates = tl.load(rates + places, inside, 0.0)
    while row < end:
        q = tl.load(query + row * query_token_stride + group * query_head_stride + keys, keys < K, 0.0)
        k = tl.load(key + row * key_token_stride + group * key_head_stride + keys, keys < K, 0.0)
        q, k = (
            q.to(tl.float32) * _unit_factor(q, NORMALIZE, 0),
            k.to(tl.float32) * _unit_factor(k, NORMALIZE, 0),
        )
        added = tl.load(
            value + row * value_token_stride + head * value_head_stride + columns, columns < V, 0.0
        )
        added, at = added.to(tl.float32), row * HEADS + head
        if BY_KEY:
            at = at * K + tl.minimum(keys, K - 1)
        if BY_VALUE:
            at = at * V + tl.minimum(columns, V - 1)
        logs = tl.load(log_decay + at)
        if rates is not None:
            logs = logs * own_rates
        state *= tl.exp(logs)
        if beta is not None:
            added = (added - tl.sum(k * state, 0, keep_dims=True)) * tl.load(beta + row * HEADS + head)
        state += k * added
        result = tl.sum(q * state, 0, keep_dims=True) * scale
        tl.store(out + (row * HEADS + head) * V + columns, result, columns < V)
        target = tl.load(write_slots + row)
        if target >= 0:
            tl.store(states + target * (HEADS * K * V) + places, state, inside)
        row += 1


@triton.jit
def _invert(lower, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of the identity plus a strictly lower triangle, by doubling its blocks on the diagonal."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, 0.0) - tl.where(rows ^ columns == 1, lower, 0.0)
    for level in range(1, LEVELS):
        corner = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit(do_not_specialize=_STEP)
def chunked_scan_kernel(
    query, query_token_stride, query_head_stride, key, key_token_stride, key_head_stride,
    value, value_token_stride, value_head_stride, log_decay, beta,
    states, read_slots, write_slots, query_starts, seq_lens, out, sequences, scale,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr,
    NORMALIZE: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Within a chunk, tokens meet as in attention. The state is formed only between chunks."""
    first, end, slot = _run(read_slots, query_starts, seq_lens, sequences)
    head, group = tl.program_id(1), tl.program_id(1) // (HEADS // GROUPS)
    keys, columns = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, places = (keys[:, None] < K) & (columns < V), (head * K + keys[:, None]) * V + columns
    state = tl.load(states + slot * (HEADS * K * V) + places, inside & (slot >= 0), 0.0)
    steps = tl.arange(0, CHUNK)
    while first < end:
        count = _rows_to_write(write_slots, first, end, CHUNK)
        real, rows = steps < count, first + steps
        has_key, has_value = real[:, None] & (keys[None, :] < K), real[:, None] & (columns < V)
        # The log of the decay from the chunk's start, and the decay from each token to each later one.
        logs = tl.load(log_decay + rows * HEADS + head, real, 0.0)
        since_start = tl.cumsum(logs, 0)
        is_later = steps[:, None] > steps[None, :]
        spans = tl.cumsum(tl.where(is_later, logs[:, None], 0.0), 0)
        between = tl.where(steps[:, None] >= steps[None, :], tl.exp(spans), 0.0)

        # Queries and keys are multiplied as they are stored, and their lengths are divided out afterwards.
        at = key + rows[:, None] * key_token_stride + group * key_head_stride + keys[None, :]
        k, narrow_state = tl.load(at, has_key, 0.0), state.to(key.dtype.element_ty)
        key_factors, decays = _unit_factor(k, NORMALIZE, 1), tl.exp(since_start)[:, None]
        at_value = value + rows[:, None] * value_token_stride + head * value_head_stride + columns
        added = tl.load(at_value, has_value, 0.0).to(tl.float32)
        if beta is not None:
            shares = tl.load(beta + rows * HEADS + head, real, 0.0)[:, None] * key_factors
            added -= decays * key_factors * tl.dot(k, narrow_state, input_precision=PRECISION)
            overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION)
            inverse = _invert(
                tl.where(is_later, shares * key_factors * between * overlaps, 0.0), CHUNK, LEVELS, PRECISION
            )
            added = tl.dot(inverse, shares * added, input_precision=PRECISION)
        else:
            added *= key_factors

        # Before the results, which read the old state's copy. The other order spills registers.
        to_end = tl.sum(tl.where(steps[:, None] == CHUNK - 1, between, 0.0), 0)[:, None]
        state *= tl.exp(tl.sum(logs))
        state = tl.dot(tl.trans(k), (added * to_end).to(k.dtype), state, input_precision=PRECISION)

        at = query + rows[:, None] * query_token_stride + group * query_head_stride + keys[None, :]
        q = tl.load(at, has_key, 0.0)
        result = decays * tl.dot(q, narrow_state, input_precision=PRECISION)
        scores = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
        result += tl.dot(scores, added, input_precision=PRECISION)
        result *= _unit_factor(q, NORMALIZE, 1) * scale
        tl.store(out + (rows[:, None] * HEADS + head) * V + columns, result, has_value)
        first += count
        target = tl.load(write_slots + first - 1)
        if target >= 0:
            tl.store(states + target * (HEADS * K * V) + places, state, inside)

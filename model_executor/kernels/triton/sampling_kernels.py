# mypy: allow-untyped-defs
"""From logits to tokens. `sampling.py` launches these, and describes the plan that they follow.

The vocabulary is cut into groups. One kernel adjusts the logits and notes each group's maximum and mass, with
many programs for a row. Another draws with one program for a row, and reads only the groups that can matter.
A token's gap is how far its logit lies below the row's best. A cut keeps the tokens whose gap is no larger.
"""

import triton
import triton.language as tl

from model_executor import step

# The plan's first words are its number of rows and the step's seed. The words of each row follow.
HEADER_WORDS, ROW_WORDS = tl.constexpr(4), tl.constexpr(20)
TEMPERATURE, TOP_P, CUT, REPETITION, FREQUENCY, PRESENCE, TOP_K, SEED = map(tl.constexpr, range(8))
POSITION, BIAS_START, BIAS_COUNT, MASK_START = map(tl.constexpr, range(9, 13))
SLOT, IS_NEW, IN_FLIGHT, TOKENS_START, PROMPT_END, SETTLED_END, TOKENS_END = map(tl.constexpr, range(13, 20))

GROUP = tl.constexpr(128)
LIST_STEP = tl.constexpr(1024)
# Finite, so that it still drops a token that is ruled out.
NO_CUT = tl.constexpr(3e38)
INFINITY = tl.constexpr(float("inf"))
NOT_FINITE, RULED_OUT = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.RULED_OUT)
# What the model's own logits hold. The greatest counts.
ONLY_MINUS_INFINITY, SOUND, FAULTY = map(tl.constexpr, range(3))


@triton.jit
def count_tokens_kernel(plan, counts, VOCAB: tl.constexpr):
    """Updates a sequence's counts: twice a token's number in the output, plus 1 if in the prompt."""
    row = tl.program_id(0)
    if row >= tl.load(plan):
        return
    fields = plan + HEADER_WORDS + row * ROW_WORDS
    slot = tl.load(fields + SLOT)
    if slot < 0:
        return
    own = counts + slot.to(tl.int64) * VOCAB
    if tl.load(fields + IS_NEW) != 0:
        for first in range(0, VOCAB, LIST_STEP):
            ids = first + tl.arange(0, LIST_STEP)
            tl.store(own + ids, 0, ids < VOCAB)
    tl.debug_barrier()
    prompt_end, end = tl.load(fields + PROMPT_END), tl.load(fields + SETTLED_END)
    for first in range(tl.load(fields + TOKENS_START), end, LIST_STEP):
        places = first + tl.arange(0, LIST_STEP)
        tokens = tl.load(plan + places, places < end, 0)
        tl.atomic_or(own + tokens, 1, places < prompt_end, sem="relaxed")
        tl.atomic_add(own + tokens, 2, (places >= prompt_end) & (places < end), sem="relaxed")


@triton.jit
def _add_biases(logits, plan, start, count, first_id, end_id):
    """To those of the listed tokens that are in this program's range. The amounts follow the ids."""
    tl.debug_barrier()
    for first in range(0, count, LIST_STEP):
        places = first + tl.arange(0, LIST_STEP)
        tokens = tl.load(plan + start + places, places < count, -1)
        ours = (tokens >= first_id) & (tokens < end_id)
        amounts = tl.load(plan + start + count + places, ours, 0).to(tl.float32, bitcast=True)
        tl.store(logits + tokens, tl.load(logits + tokens, ours, 0.0) + amounts, ours)
    tl.debug_barrier()


@triton.jit
def _penalized(values, ids, state, plan, fields, last_tokens):
    """Tokens that the counts lack count too: a draft's, which may be rejected, and the one in flight."""
    times = state >> 1
    for place in range(tl.load(fields + SETTLED_END), tl.load(fields + TOKENS_END)):
        times += (ids == tl.load(plan + place)).to(tl.int32)
    in_flight = tl.load(fields + IN_FLIGHT)
    times += (ids == tl.load(last_tokens + in_flight, in_flight >= 0, -1)).to(tl.int32)
    repetition = tl.load(fields + REPETITION).to(tl.float32, bitcast=True)
    frequency = tl.load(fields + FREQUENCY).to(tl.float32, bitcast=True)
    presence = tl.load(fields + PRESENCE).to(tl.float32, bitcast=True)
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    amounts = frequency * times + tl.where(times > 0, presence, 0.0)
    return tl.where((state != 0) | (times > 0), repeated - amounts, values)


@triton.jit
def adjust_kernel(
    logits,
    plan,
    counts,
    last_tokens,
    maxima,
    masses,
    healths,
    row_stride,
    VOCAB: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    """Applies bias, penalties and mask in place. A group's mass is relative to its own best token."""
    row, tile = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(plan):
        return
    fields = plan + HEADER_WORDS + row * ROW_WORDS
    logits += row.to(tl.int64) * row_stride
    groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = ids < VOCAB
    values = tl.load(logits + ids, inside, -INFINITY)
    health = tl.where(values < INFINITY, tl.where(values > -INFINITY, SOUND, ONLY_MINUS_INFINITY), FAULTY)

    bias_count, slot = tl.load(fields + BIAS_COUNT), tl.load(fields + SLOT)
    mask_start = tl.load(fields + MASK_START)
    if bias_count > 0:
        first_id = tile * (TILE_GROUPS * GROUP)
        end_id = tl.minimum(first_id + TILE_GROUPS * GROUP, VOCAB)
        _add_biases(logits, plan, tl.load(fields + BIAS_START), bias_count, first_id, end_id)
        values = tl.load(logits + ids, inside, -INFINITY)
    if slot >= 0:
        state = tl.load(counts + slot.to(tl.int64) * VOCAB + ids, inside, 0)
        values = _penalized(values, ids, state, plan, fields, last_tokens)
    if mask_start >= 0:
        words = tl.load(plan + mask_start + ids // 32, inside, 0)
        values = tl.where((words >> ids % 32) & 1 != 0, values, -INFINITY)
    if (slot >= 0) | (mask_start >= 0):
        tl.store(logits + ids, values, inside)

    place = row * tl.num_programs(1)
    tl.store(healths + place + tile, tl.max(tl.where(values == values, health, FAULTY)))
    best = tl.max(values, axis=1)
    tl.store(maxima + place * TILE_GROUPS + groups, best)
    temperature = tl.load(fields + TEMPERATURE).to(tl.float32, bitcast=True)
    if temperature > 0:
        weights = tl.where(values > -INFINITY, tl.exp((values - best[:, None]) / temperature), 0.0)
        tl.store(masses + place * TILE_GROUPS + groups, tl.sum(weights, axis=1))


@triton.jit
def _list_groups(listed, chosen):
    """Writes the numbers of the chosen groups one after another, and returns how many there are."""
    ends = tl.cumsum(chosen.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(listed + ends - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def _listed_gaps(logits, best, listed, first, count, VOCAB: tl.constexpr, BATCH: tl.constexpr):
    places = first + tl.arange(0, BATCH)
    groups = tl.load(listed + places, places < count, 0)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return groups, best - tl.load(logits + ids, (places < count)[:, None] & (ids < VOCAB), -INFINITY)


@triton.jit
def _top_k_cut(logits, best, group_gaps, listed, top_k, high, VOCAB: tl.constexpr, BATCH: tl.constexpr):
    """The gap of the k-th best token, or `high` if that is less. A bisection whose ends move to real gaps."""
    low = high * 0
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle < high, middle, low)
        chosen = group_gaps <= middle
        if tl.sum(chosen.to(tl.int32)) >= top_k:  # each group has a token within the cut
            high = tl.max(tl.where(chosen, group_gaps, 0.0))
        else:
            count = _list_groups(listed, chosen)
            kept = tl.zeros([BATCH, GROUP], tl.int32)
            last_kept = tl.zeros([BATCH, GROUP], tl.float32)
            first_dropped = tl.full([BATCH, GROUP], INFINITY, tl.float32)
            for first in range(0, count, BATCH):
                _, gaps = _listed_gaps(logits, best, listed, first, count, VOCAB, BATCH)
                kept += (gaps <= middle).to(tl.int32)
                last_kept = tl.maximum(last_kept, tl.where(gaps <= middle, gaps, 0.0))
                first_dropped = tl.minimum(first_dropped, tl.where(gaps <= middle, INFINITY, gaps))
            total = tl.sum(kept)
            if total < top_k:
                low = tl.minimum(tl.min(first_dropped), tl.min(tl.where(chosen, INFINITY, group_gaps)))
            else:
                high = tl.max(last_kept)
                low = tl.where(total == top_k, high, low)
    return high


@triton.jit
def _masses_within(
    logits, best, group_gaps, listed, masses, cut, temperature, VOCAB: tl.constexpr, BATCH: tl.constexpr
):
    chosen = group_gaps <= cut
    count = _list_groups(listed, chosen)
    for first in range(0, count, BATCH):
        groups, gaps = _listed_gaps(logits, best, listed, first, count, VOCAB, BATCH)
        weights = tl.where(gaps <= cut, tl.exp(-gaps / temperature), 0.0)
        tl.store(masses + groups, tl.sum(weights, axis=1), first + tl.arange(0, BATCH) < count)
    tl.debug_barrier()
    return tl.load(masses + tl.arange(0, group_gaps.shape[0]), chosen, 0.0)


@triton.jit
def _pick(weights, bits):
    """Inverts the distribution at a random number. Rounding never leads to an entry of no weight."""
    places, ends = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0)
    target = (bits >> 8).to(tl.float32) * (1.0 / 16777216.0) * tl.max(ends)
    first = tl.min(tl.where((ends > target) & (weights > 0), places, weights.shape[0]))
    return tl.minimum(first, tl.max(tl.where(weights > 0, places, 0)))


@triton.jit
def _draw(logits, plan, row, best, group_gaps, listed, masses, VOCAB: tl.constexpr, BATCH: tl.constexpr):
    """A group by its mass, and then a token in it. Top-p is by rejection, as in `draw_on_host`."""
    fields = plan + HEADER_WORDS + row * ROW_WORDS
    temperature = tl.load(fields + TEMPERATURE).to(tl.float32, bitcast=True)
    top_p = tl.load(fields + TOP_P).to(tl.float32, bitcast=True)
    cut = tl.load(fields + CUT).to(tl.float32, bitcast=True)
    top_k, position = tl.load(fields + TOP_K), tl.load(fields + POSITION)
    # A seeded draw depends on the seed and the position alone.
    seed_words = tl.where(position < 0, 1, HEADER_WORDS + row * ROW_WORDS + SEED)
    low, high = tl.load(plan + seed_words), tl.load(plan + seed_words + 1)
    seed = (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF)
    counter = tl.where(position < 0, row, position)

    if top_k > 0:
        cut = _top_k_cut(logits, best, group_gaps, listed, top_k, cut, VOCAB, BATCH)
    if cut < NO_CUT:
        weights = _masses_within(logits, best, group_gaps, listed, masses, cut, temperature, VOCAB, BATCH)
    else:
        own = tl.load(masses + tl.arange(0, group_gaps.shape[0]), group_gaps < INFINITY, 0.0)
        weights = own * tl.exp(-group_gaps / temperature)
    nucleus = top_p * tl.sum(weights)
    token, attempt, goes_on = row * 0, row * 0, row >= 0
    while goes_on:
        for_group, for_token, _, _ = tl.philox(seed, counter, attempt, attempt * 0, attempt * 0)
        first_id = _pick(weights, for_group) * GROUP
        ids = first_id + tl.arange(0, GROUP)
        gaps = best - tl.load(logits + ids, ids < VOCAB, -INFINITY)
        shares = tl.where(gaps <= cut, tl.exp((tl.min(gaps) - gaps) / temperature), 0.0)
        token = first_id + _pick(shares, for_token)
        gap = best - tl.load(logits + token)
        goes_on = (top_p < 1) & (gap > 0)
        if goes_on:
            cut = (gap.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)  # only likelier tokens
            weights = _masses_within(logits, best, group_gaps, listed, masses, cut, temperature, VOCAB, BATCH)
            goes_on = tl.sum(weights) >= nucleus
        attempt += 1
    return token


@triton.jit
def draw_kernel(
    logits,
    plan,
    maxima,
    masses,
    healths,
    listed,
    results,
    tokens,
    row_stride,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    BATCH: tl.constexpr,
):
    """A result is a token or the code of a failure. `tokens` has 0 for the latter, so it can be embedded."""
    row = tl.program_id(0)
    if row >= tl.load(plan):
        return
    logits += row.to(tl.int64) * row_stride
    first_group = row * (TILES * TILE_GROUPS)
    tiles, groups = tl.arange(0, PADDED_TILES), tl.arange(0, PADDED_TILES * TILE_GROUPS)
    health = tl.max(tl.load(healths + row * TILES + tiles, tiles < TILES, ONLY_MINUS_INFINITY))
    bests = tl.load(maxima + first_group + groups, groups < TILES * TILE_GROUPS, -INFINITY)
    best = tl.max(bests)
    if (health != SOUND) | (tl.abs(best) == INFINITY):
        result = tl.where(health != SOUND, NOT_FINITE, RULED_OUT)
    elif tl.load(plan + HEADER_WORDS + row * ROW_WORDS + TEMPERATURE) == 0:
        ids = tl.min(tl.where(bests == best, groups, VOCAB)) * GROUP + tl.arange(0, GROUP)
        result = tl.min(tl.where(tl.load(logits + ids, ids < VOCAB, -INFINITY) == best, ids, VOCAB))
    else:
        result = _draw(
            logits, plan, row, best, best - bests, listed + first_group, masses + first_group, VOCAB, BATCH
        )
    tl.store(results + row, result)
    tl.store(tokens + row, tl.maximum(result, 0))

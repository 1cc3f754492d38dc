"""Inputs on which a kernel must equal its reference, shared by every backend and device.

@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel(case):
    case.check(Target("triton", "cuda", torch.bfloat16))
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from compilation.ops import find_kernel, reference
from compilation.ops.packing import write_rows
from compilation.ops.quantized import SCALE_BYTES
from kv.specs import Reach

# Both relative and absolute. For the 16-bit types, two units in the last place of a value near 1.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
EPS = 1e-5
MAX_POSITION = 200
# Reading a block through such a table entry faults, or at least gives a wrong answer.
GARBAGE_BLOCKS = (2**31 - 1, -(2**31), -1)


@dataclass(frozen=True)
class Target:
    """Whose kernels run, and on what kind of tensors."""

    backend: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    # None: the same as the activations.
    cache_dtype: torch.dtype | None = None
    # Stores keys as [blocks, kv_heads, D, block_size] and values as [blocks, kv_heads, block_size, D].
    heads_first: bool = False
    # Replaces each case's own, for a backend that takes only some sizes.
    block_size: int | None = None

    def kernel(self, name):
        return find_kernel(name, self.backend)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def tensor(self, values, dtype):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def caches(self, keys, values):
        """Copies of two [blocks, block_size, kv_heads, D] tensors, in this target's type and layout."""
        keys, values = (x.to(self.device, self.cache_dtype or self.dtype, copy=True) for x in (keys, values))
        if self.heads_first:
            keys = keys.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
            values = values.transpose(1, 2).contiguous().transpose(1, 2)
        return keys, values


def pack_weight(weight, packed):
    """Writes all of weight [parts * part_features, K] into `packed`."""
    packed[:, -1].zero_()
    write_rows(weight, packed, 0, len(weight) // len(packed))


def assert_matches(actual, expected):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_result_matches(actual, expected):
    assert actual.is_contiguous()
    assert_matches(actual, expected)


def merged_projection(target, tokens, heads, kv_heads, head_size, value_size=None):
    """Query, key and value, as the strided views that a model passes."""
    shapes = [(heads, head_size), (kv_heads, head_size), (kv_heads, value_size or head_size)]
    widths = [count * size for count, size in shapes]
    parts = target.randn(tokens, sum(widths)).split(widths, dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))


def key_and_value_contents(contents, head_size, value_size):
    """`contents` is [2, ..., the larger size]."""
    return contents[0, ..., :head_size].contiguous(), contents[1, ..., : value_size or head_size].contiguous()


def norm_weight(target, width):
    return (torch.rand(width) + 0.5).to(target.device)


def rotary_inputs(target, tokens, rotary_size):
    angles = torch.rand(MAX_POSITION, rotary_size // 2) * 2 * torch.pi
    positions = torch.randint(MAX_POSITION, (tokens,))
    return positions.to(target.device), torch.cat([angles.cos(), angles.sin()], dim=1).to(target.device)


def cache_write_inputs(target, tokens, kv_heads, head_size, block_size, value_size=None):
    """Two equal pairs of full caches, and shuffled slots of which every third is padding.

    No token writes the first or last slot, which is where a mishandled -1 would land.
    """
    block_size = target.block_size or block_size
    blocks = tokens // block_size + 3
    contents = torch.randn(2, blocks, block_size, kv_heads, max(head_size, value_size or 0))
    contents = key_and_value_contents(contents, head_size, value_size)
    slots = torch.randperm(blocks * block_size - 2)[:tokens] + 1
    slots[2::3] = -1
    return target.caches(*contents), target.caches(*contents), slots.to(target.device)


def check_rms_norm(target, tokens, width, heads=None, magnitude=1.0):
    x = target.randn(tokens, width) if heads is None else target.randn(tokens, heads + 3, width)[:, 1:-2]
    x *= magnitude
    weight = norm_weight(target, width)
    assert_result_matches(target.kernel("rms_norm")(x, weight, EPS), reference.rms_norm(x, weight, EPS))


def check_add_rms_norm(target, tokens, width):
    x, residual = target.randn(tokens, width + 16)[:, 16:], target.randn(tokens, width)
    weight = norm_weight(target, width)
    actual = target.kernel("add_rms_norm")(x, residual, weight, EPS)
    # The reference runs second, so that it would also expose a kernel that changed its inputs.
    for result, expected in zip(actual, reference.add_rms_norm(x, residual, weight, EPS), strict=True):
        assert_result_matches(result, expected)


def check_gated_activation(target, tokens, width, activation):
    x = (target.randn(tokens, 2 * width + 16) * 3)[:, 16:]
    x[0, :2] = target.tensor([-200, 200], target.dtype)  # exp overflows in a careless sigmoid or tanh
    actual = target.kernel("gated_activation")(x, activation)
    assert_result_matches(actual, reference.gated_activation(x, activation))


def check_rotary_embedding(target, tokens, heads, head_size, rotary_size=None, layout=()):
    """`layout` is the op's `interleaved` and `offset`."""
    x = target.randn(tokens, heads + 3, head_size)[:, 1:-2]
    inputs = x, *rotary_inputs(target, tokens, rotary_size or head_size), *layout
    assert_result_matches(target.kernel("rotary_embedding")(*inputs), reference.rotary_embedding(*inputs))


def check_write_kv_cache(target, tokens, kv_heads, head_size, block_size=16, value_size=None):
    _, key, value = merged_projection(target, tokens, 2, kv_heads, head_size, value_size)
    key[0, 0, 0], value[0, 0, 0] = torch.inf, -torch.inf  # must saturate
    actual, expected, slots = cache_write_inputs(target, tokens, kv_heads, head_size, block_size, value_size)
    target.kernel("write_kv_cache")(key, value, *actual, slots)
    reference.write_kv_cache(key, value, *expected, slots)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_rope_and_cache(
    target,
    tokens,
    heads,
    kv_heads,
    head_size,
    rotary_size=None,
    norms=False,
    block_size=16,
    value_size=None,
    layout=(),
):
    inputs = (
        *merged_projection(target, tokens, heads, kv_heads, head_size, value_size),
        *rotary_inputs(target, tokens, rotary_size or head_size),
    )
    weights = [norm_weight(target, head_size) if norms else None for _ in range(2)]
    actual, expected, slots = cache_write_inputs(target, tokens, kv_heads, head_size, block_size, value_size)
    query = target.kernel("rope_and_cache")(*inputs, *actual, slots, *weights, EPS, *layout)
    assert_result_matches(query, reference.rope_and_cache(*inputs, *expected, slots, *weights, EPS, *layout))
    assert_matches(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)


def attention_inputs(
    target,
    sequences,
    heads=4,
    kv_heads=2,
    head_size=32,
    block_size=16,
    padding_rows=0,
    max_len=0,
    value_size=None,
):
    """The six input tensors of `paged_attention`, for sequences given as (rows, cached tokens).

    Blocks are shuffled. Unused slots, block 0 and padding rows hold NaN; unused table entries hold garbage.
    """
    block_size = target.block_size or block_size
    rows, lengths = zip(*sequences, strict=True)
    width = -(-max(max_len, *lengths) // block_size) + 1
    free = (torch.randperm(sum(-(-length // block_size) for length in lengths) + 2) + 1).tolist()
    contents = torch.full(
        (2, len(free) + 1, block_size, kv_heads, max(head_size, value_size or 0)), torch.nan
    )
    tables = []
    for length in lengths:
        blocks = [free.pop() for _ in range(0, length, block_size)]
        for index, block in enumerate(blocks):
            contents[:, block, : length - index * block_size].normal_()
        tables.append(blocks + [GARBAGE_BLOCKS[i % 3] for i in range(len(blocks), width)])

    query, _, _ = merged_projection(target, sum(rows) + padding_rows, heads, kv_heads, head_size)
    query *= 2  # peaked weights, so that one wrong key shows even in a long context
    query_starts = [0, *itertools.accumulate(rows)]
    query[~real_rows(query, query_starts, lengths)] = torch.nan
    metadata = (target.tensor(values, torch.int32) for values in (tables, query_starts, lengths))
    return query, *target.caches(*key_and_value_contents(contents, head_size, value_size)), *metadata


def real_rows(query, query_starts, seq_lens):
    real = torch.zeros(len(query), dtype=torch.bool, device=query.device)
    for (start, end), length in zip(itertools.pairwise(query_starts), seq_lens, strict=True):
        real[start:end] = length > 0
    return real


def run_attention(kernel, inputs, window=0, softcap=0.0, **more):
    """`more` are the op's chunk, sinks and slopes."""
    query, _, values, *_ = inputs
    value_size = values.shape[-1] - SCALE_BYTES * (values.element_size() == 1)
    out = query.new_full((*query.shape[:2], value_size), torch.nan)
    kernel(*inputs, out, query.shape[-1] ** -0.5, window, softcap, **more)
    return out


def assert_attention_matches(out, inputs, window=0, softcap=0.0, **more):
    query, *_, query_starts, seq_lens = inputs
    real = real_rows(query, query_starts.tolist(), seq_lens.tolist())
    assert_matches(out[real], run_attention(reference.paged_attention, inputs, window, softcap, **more)[real])


def attention_case_inputs(
    target, window=0, softcap=0.0, chunk=0, sinks=False, slopes=False, latent=False, spans=(), **shape
):
    """The tensors and the options of `run_attention`, from the arguments of a case."""
    inputs, options = attention_inputs(target, **shape), {"window": window, "softcap": softcap}
    heads = inputs[0].shape[1]
    if chunk:
        options["chunk"] = chunk
    if sinks:  # exp of the first overflows
        options["sinks"] = target.tensor([200, *torch.linspace(-2, 5, heads - 1)], torch.float32)
    if slopes:
        options["slopes"] = torch.logspace(-1, -8, heads, base=2, device=target.device)
    if latent:
        options["latent_query"] = target.randn(len(inputs[0]), heads, shape["value_size"] + 1)[..., 1:]
    if spans:  # of rows that see each other
        options["ahead"] = target.tensor([0] * (len(inputs[0]) + 5), torch.int32)
        for start, end in spans:
            options["ahead"][start:end] = torch.arange(end - start).flip(0)
    if target.block_size is None:  # Blocks that no row sees have been given back.
        for table, (rows, length) in zip(inputs[3], shape["sequences"], strict=True):
            table[: Reach(window, chunk).first_visible(max(length - rows, 0)) // inputs[1].shape[1]] = (
                GARBAGE_BLOCKS[0]
            )
    return inputs, options


def check_paged_attention(target, sequences, window=0, softcap=0.0, **arguments):
    inputs, options = attention_case_inputs(target, window, softcap, sequences=sequences, **arguments)
    out = run_attention(target.kernel("paged_attention"), inputs, **options)
    assert_attention_matches(out, inputs, **options)


def check_softcap(target, shape):
    x = (target.randn(*shape[:-1], shape[-1] + 16) * 20)[..., 16:]
    x[..., :2] = target.tensor([-6e4, 6e4], target.dtype)
    assert_result_matches(target.kernel("softcap")(x, 30.0), reference.softcap(x.float(), 30.0).to(x.dtype))


def check_top_k(target, shape, k, step=1):
    """On few distinct values, so that many tie. A padding row of any garbage gets k different indices."""
    x = (target.randn(*shape[:-1], shape[-1] * step + 3) * 2).round()[..., 3::step]
    x[..., 1::5] = -torch.inf
    actual = target.kernel("top_k")(x, k)
    assert all(result.is_contiguous() for result in actual)
    torch.testing.assert_close(actual, reference.top_k(x, k), rtol=0, atol=0)
    for step, garbage in [(2, torch.nan), (1, -torch.inf), (1, torch.nan)]:
        x[..., ::step] = garbage
        for row in target.kernel("top_k")(x, k)[1].view(-1, k).tolist():
            assert len(set(row) & set(range(shape[-1]))) == k


@dataclass(frozen=True)
class Case:
    checker: Callable
    name: str
    arguments: dict = field(repr=False)

    @property
    def op(self):
        return self.checker.__name__.removeprefix("check_")

    def check(self, target):
        torch.manual_seed(0)
        self.checker(target, **self.arguments)

    def __str__(self):
        return f"{self.op}-{self.name}"


def case(checker, name, **arguments):
    return Case(checker, name, arguments)


def attention(name, sequences, **arguments):
    return case(check_paged_attention, name, sequences=sequences, **arguments)


def decode(*lengths):
    return [(1, length) for length in lengths]


DECODE = decode(1, 16, 17, 150)
MIXED = [(1, 70), (37, 37), (1, 1), (5, 133), (2, 16)]

POINTWISE_CASES = [
    case(check_rms_norm, "one_token", tokens=1, width=4096),
    case(check_rms_norm, "odd_width", tokens=5, width=100),
    case(check_rms_norm, "heads", tokens=3, heads=11, width=80),
    case(check_rms_norm, "squares_overflow_fp16", tokens=2, width=576, magnitude=1000.0),
    case(check_rms_norm, "eps_matters", tokens=2, width=64, magnitude=0.003),
    case(check_add_rms_norm, "one_token", tokens=1, width=4096),
    case(check_add_rms_norm, "odd_width", tokens=5, width=100),
    case(check_gated_activation, "silu", tokens=3, width=1536, activation="silu"),
    case(check_gated_activation, "gelu_tanh", tokens=3, width=100, activation="gelu_tanh"),
    case(check_rotary_embedding, "whole", tokens=4, heads=9, head_size=128),
    case(check_rotary_embedding, "partial", tokens=4, heads=3, head_size=80, rotary_size=20),
    case(check_write_kv_cache, "many_heads", tokens=7, kv_heads=9, head_size=128),
    case(check_write_kv_cache, "odd_sizes", tokens=11, kv_heads=3, head_size=24, block_size=5),
    case(check_rope_and_cache, "plain", tokens=7, heads=9, kv_heads=3, head_size=64),
    case(check_rope_and_cache, "norms", tokens=4, heads=18, kv_heads=9, head_size=128, norms=True),
    case(check_rope_and_cache, "partial", tokens=4, heads=2, kv_heads=2, head_size=96, rotary_size=72),
    case(
        check_rope_and_cache,
        "partial_with_norms",
        tokens=4,
        heads=2,
        kv_heads=1,
        head_size=24,
        rotary_size=12,
        norms=True,
        block_size=5,
    ),
]

ATTENTION_CASES = [
    attention("first_token", decode(1)),
    attention("decode", DECODE),
    attention("decode_long", decode(1100), max_len=4096),
    attention("decode_short_in_wide_table", decode(3), max_len=4096),
    attention("decode_graph", decode(40, 7, 0, 0)),
    attention("decode_padded_rows", decode(40, 7, 300), padding_rows=1),
    attention("prefill", [(150, 150)]),
    attention("prefill_chunk", [(20, 420)], padding_rows=4),
    attention("mixed", MIXED, padding_rows=2),
    attention("group_1", MIXED, heads=2, kv_heads=2, head_size=16),
    attention("group_3", MIXED, heads=9, kv_heads=3, head_size=64),
    attention("group_7", MIXED, heads=7, kv_heads=1, head_size=24),
    attention("group_7_decode", DECODE, heads=14, kv_heads=2, head_size=64),
    attention("group_20", [(1, 70), (2, 16), (1, 1)], heads=20, kv_heads=1),
    attention("group_20_decode", DECODE, heads=20, kv_heads=1),
    *(attention(f"head_{size}", MIXED, kv_heads=1, head_size=size) for size in (80, 96, 128, 256)),
    *(attention(f"head_{size}_decode", DECODE, kv_heads=1, head_size=size) for size in (80, 128, 256)),
    *(attention(f"block_{size}", MIXED, kv_heads=1, block_size=size) for size in (1, 5, 256)),
    attention("window", [*MIXED, (150, 200)], window=20),
    attention("window_1", MIXED, window=1),
    attention("window_decode", decode(99, 100, 101, 700), window=100),
    attention("window_chunk", [(40, 500)], window=130),
    attention("window_past_the_table", DECODE, window=4096),
    attention("softcap", MIXED, softcap=2.0),
    attention("softcap_window_decode", DECODE, softcap=50.0, window=16),
]

# Sequences that own no rows, which only a full graph of a mixed batch has. T == S in the first two.
MIXED_GRAPH_CASES = [
    attention("mixed_graph", [(1, 90), (5, 21), *[(0, 0)] * 6], padding_rows=2),
    attention("mixed_graph_one_prompt", [(24, 160), *[(0, 0)] * 23], kv_heads=1, window=70),
    attention("mixed_graph_past_max_seqs", [(1, 90), (70, 70), (0, 0), (0, 0)], padding_rows=9),
]

CASES = POINTWISE_CASES + ATTENTION_CASES + MIXED_GRAPH_CASES

# What only imported models need.
IMPORTED_POINTWISE_CASES = [
    case(check_softcap, "logits", shape=(2, 9001)),
    case(check_softcap, "heads", shape=(3, 2, 21)),
    case(check_top_k, "experts", shape=(70, 128), k=8),
    case(check_top_k, "groups", shape=(5, 3, 7), k=2, step=2),
    case(check_top_k, "all_of_one_row", shape=(6,), k=6),
    case(check_top_k, "four_dimensions", shape=(2, 3, 2, 5), k=1),
    *(
        case(check_gated_activation, name, tokens=3, width=100, activation=name)
        for name in ("gelu", "relu", "relu2")
    ),
    *(
        case(checker, name, tokens=4, heads=3, head_size=80, rotary_size=size, layout=layout, **more)
        for checker, more in [(check_rotary_embedding, {}), (check_rope_and_cache, {"kv_heads": 1})]
        for name, size, layout in [
            ("interleaved", 80, (True, 0)),
            ("interleaved_middle", 20, (True, 7)),
            ("trailing", 32, (False, 48)),
        ]
    ),
    case(check_write_kv_cache, "narrow_values", tokens=7, kv_heads=3, head_size=48, value_size=32),
    case(
        check_write_kv_cache, "wide_values", tokens=7, kv_heads=2, head_size=24, value_size=44, block_size=5
    ),
    case(
        check_rope_and_cache,
        "everything",
        tokens=4,
        heads=4,
        kv_heads=2,
        head_size=48,
        value_size=32,
        rotary_size=16,
        layout=(True, 32),
        norms=True,
    ),
]

IMPORTED_ATTENTION_CASES = [
    attention("ahead", [(1, 9), (170, 270), (6, 6)], kv_heads=1, spans=[(4, 162), (164, 171), (171, 175)]),
    attention("ahead_window", [(70, 150)], kv_heads=1, window=21, spans=[(0, 60)]),
    attention("latent", [(1, 139), (9, 20)], heads=7, kv_heads=1, head_size=16, value_size=32, latent=True),
    attention("latent_odd", decode(33, 2), kv_heads=1, head_size=8, value_size=20, window=7, latent=True),
    attention("chunked", [*MIXED, (150, 200)], chunk=24),
    attention("chunked_decode", decode(199, 200, 201, 700), chunk=200),
    attention("chunked_window", [(40, 420)], chunk=200, window=130),
    attention("sinks", MIXED, sinks=True, padding_rows=2),
    attention("sinks_decode", decode(1, 700), sinks=True),
    attention("slopes", MIXED, heads=6, slopes=True),
    attention("slopes_decode", decode(1, 700), kv_heads=4, slopes=True),
    attention("narrow_values", MIXED, head_size=48, value_size=32),
    attention("narrow_values_decode", decode(3, 700), head_size=192, value_size=128),
    attention("wide_values", MIXED, head_size=24, value_size=44, block_size=5),
    attention("everything", MIXED, window=50, softcap=2.0, chunk=64, sinks=True, slopes=True, value_size=16),
]

IMPORTED_CASES = IMPORTED_POINTWISE_CASES + IMPORTED_ATTENTION_CASES

# The wider sweep: too slow for every commit under an interpreter.
SWEEP_CASES = [
    attention("many_sequences", [*decode(*range(1, 300)), (9, 40)], kv_heads=1),
    *(
        attention(
            f"{name}-group_{group}-head_{head_size}-window_{window}",
            sequences,
            heads=2 * group,
            head_size=head_size,
            window=window,
            softcap=30.0 if window else 0.0,
        )
        for name, sequences in [("decode", decode(513, 64)), ("mixed", [(1, 257), (67, 195), (3, 3)])]
        for group, head_size, window in itertools.product((1, 3, 4, 8), (64, 80, 96, 128, 256), (0, 65))
    ),
]

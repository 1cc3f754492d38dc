import pytest
import torch

from compilation.graphs.launch_list import LaunchListBackend
from compilation.ops import find_kernel, reference
from compilation.ops.packing import packed_shape, unpack_weight
from model_executor.kernels import cpu
from tests.support import kernel_cases
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import CASES, IMPORTED_CASES, Target, assert_result_matches, pack_weight

pytestmark = pytest.mark.compiles

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WEIGHT_DTYPES = DTYPES[:2]


@pytest.fixture(scope="module", autouse=True, params=BUILDS)
def library(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load)
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def packed(weight, parts=1):
    shape = packed_shape(parts, len(weight) // parts, weight.shape[1], cpu.panel_width())
    target = torch.full(shape, torch.nan, dtype=weight.dtype)
    pack_weight(weight, target)
    return target


@pytest.mark.parametrize("cache_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES + IMPORTED_CASES, ids=str)
def test_kernel_equals_its_reference(case, cache_dtype):
    case.check(Target("cpu", cache_dtype=cache_dtype, heads_first=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 64, 75])
def test_a_lookup_is_exact_and_stays_in_its_table(dtype, size):
    table, ids, rows = (
        torch.randn(150, size).to(dtype),
        torch.arange(150).flip(0),
        find_kernel("table_rows", "cpu"),
    )
    for some in (ids, ids[::2]):
        assert torch.equal(rows(table, some), reference.table_rows(table, some))
    for wrong in (-1, 150):
        with pytest.raises(RuntimeError, match="out of range"):
            rows(table, torch.tensor([0, wrong]))


@pytest.mark.parametrize("size", [1, 64, 75])
def test_layer_norm_equals_its_reference(size):
    torch.manual_seed(0)
    x, (weight, bias) = torch.randn(150, 2 * size)[:, size:] + 3, torch.randn(2, size)
    for vectors in ((weight, bias), (weight, None), (None, None)):
        ours = find_kernel("layer_norm", "cpu")(x, *vectors, 0.1)
        torch.testing.assert_close(ours, reference.layer_norm(x, *vectors, 0.1))


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_packing_loses_nothing(dtype):
    weight = torch.randn(2 * 75, 9).to(dtype)
    assert torch.equal(unpack_weight(packed(weight, 2), 75), weight)
    for rows in (reference.packed_rows, find_kernel("packed_rows", "cpu")):
        assert torch.equal(rows(packed(weight), torch.arange(150).flip(0)), weight.float().flip(0))


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize(("features", "depth"), [(1, 1), (64, 32), (301, 72), (107, 1043), (40, 9001)])
def test_matmul_equals_torch_for_any_shape(dtype, features, depth):
    """On short binary fractions, whose sums are exact in any order."""
    torch.manual_seed(0)
    weight, bias = (torch.randint(-64, 64, (2 * features, depth)) / 256).to(dtype), torch.randn(2 * features)
    whole, halves = packed(weight), packed(weight, 2)
    linear = find_kernel("fused_linear", "cpu")
    for rows in [*range(1, 15), 25, 97, 200]:
        x = (torch.randint(-8, 9, (rows, depth + 3)) / 8)[:, 3:]
        product = (x.double() @ weight.double().T).float()
        assert torch.equal(linear(x, whole, 2 * features), product)
        assert torch.equal(linear(x, halves, features, bias), product + bias)
        for activation in ("silu", "gelu_tanh"):
            expected = reference.gated_activation(product + bias, activation)
            assert_result_matches(linear(x, halves, features, bias, activation=activation), expected)
    assert_result_matches(reference.fused_linear(x, halves, features, bias, activation=activation), expected)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_widening_keeps_every_bit(dtype):
    weight = (torch.randn(70, 50) * torch.logspace(-7, 3, 50)).to(dtype)
    assert torch.equal(
        find_kernel("fused_linear", "cpu")(torch.eye(50), packed(weight), 70), weight.float().T
    )


def test_a_row_of_the_matmul_depends_on_neither_batch_nor_threads(set_threads):
    x, weight = torch.randn(130, 1500), packed(torch.randn(200, 1500).half())
    linear = find_kernel("fused_linear", "cpu")
    expected = linear(x, weight, 200)
    for threads, rows in [(1, 1), (2, 3), (3, 13), (5, 100)]:
        set_threads(threads)
        assert torch.equal(linear(x[-rows:], weight, 200), expected[-rows:])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"window": 150},
        {"heads": 2, "kv_heads": 2, "head_size": 80},
        {"chunk": 131, "sinks": True, "slopes": True, "value_size": 48},
    ],
    ids=str,
)
def test_a_row_of_attention_depends_on_neither_chunk_nor_threads(set_threads, arguments):
    attend = find_kernel("paged_attention", "cpu")
    (query, *caches, table, starts, lengths), options = kernel_cases.attention_case_inputs(
        Target("cpu", heads_first=True), sequences=[(400, 400)], **arguments
    )
    whole = kernel_cases.run_attention(attend, (query, *caches, table, starts, lengths), **options)
    for threads, first, end in [(1, 399, 400), (2, 399, 400), (3, 250, 270), (2, 127, 129)]:
        set_threads(threads)
        sizes = (torch.tensor(values, dtype=torch.int32) for values in ([0, end - first], [end]))
        chunk = kernel_cases.run_attention(attend, (query[first:end], *caches, table, *sizes), **options)
        assert torch.equal(chunk, whole[first:end])


def test_attention_reads_no_block_of_an_earlier_chunk():
    attend = find_kernel("paged_attention", "cpu")
    inputs = kernel_cases.attention_inputs(Target("cpu", heads_first=True), [(3, 700)])
    expected = kernel_cases.run_attention(attend, inputs, chunk=320)
    inputs[3][0, : 640 // 16] = 0  # a block of NaN
    assert torch.equal(kernel_cases.run_attention(attend, inputs, chunk=320), expected)


def test_exact_gelu_is_within_a_millionth():
    x = torch.linspace(-12, 12, 20001)[None]
    actual = find_kernel("gated_activation", "cpu")(torch.cat([x, torch.ones_like(x)], dim=1), "gelu")
    assert (actual - reference.activate(x.double(), "gelu")).abs().max() < 1e-6


def test_routing_and_softcap_are_recorded_as_one_native_call(library):
    if library.target == "aarch64":
        pytest.skip("the emulator takes one launch at a time")
    weight, x, scores = (
        torch.stack([packed(torch.randn(9, 8)) for _ in range(4)]),
        torch.empty(3, 8),
        torch.empty(4, 3).T,
    )

    def step(backend):
        _, ids = find_kernel("top_k", backend)(scores, 3)
        routed = find_kernel("routed_linear", backend)(x[:, None], ids[:, 1:], weight, 9)
        return find_kernel("softcap", backend)(routed, 2.0)

    graph, out = (backend := LaunchListBackend()).capture(lambda: step("cpu"))
    x.normal_(), scores.normal_()
    graph.replay()
    assert (len(graph.steps), backend.unrecorded_ops) == (1, set())
    assert_result_matches(out, step("reference"))


def test_inputs_that_the_native_code_would_misread_are_refused():
    linear, weight = find_kernel("fused_linear", "cpu"), packed(torch.randn(8, 16))
    with pytest.raises(ValueError, match="not packed for 15 inputs"):
        linear(torch.randn(2, 15), weight, 8)
    with pytest.raises(ValueError, match="fp32"):
        linear(torch.randn(2, 16).half(), weight, 8)
    heads, ids = torch.randn(2, 1, 16), torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match="no 8 features to rotate from 9 on"):
        find_kernel("rotary_embedding", "cpu")(heads, ids[0], torch.randn(1, 8), False, 9)
    with pytest.raises(ValueError, match="cannot find the 17 largest"):
        find_kernel("top_k", "cpu")(heads, 17)
    with pytest.raises(ValueError, match="cannot route"):
        find_kernel("routed_linear", "cpu")(heads, ids[:1], weight[None], 8)
    caches = Target("cpu", heads_first=True).caches(*torch.randn(2, 1, 4, 1, 16))
    with pytest.raises(ValueError, match="heads of 16 and 8"):
        find_kernel("write_kv_cache", "cpu")(heads, heads[..., :8], *caches, ids[0])
    x = torch.randn(16, 3).T
    assert torch.equal(linear(x, weight, 8), linear(x.contiguous(), weight, 8))

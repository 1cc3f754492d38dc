import itertools

import pytest
import torch

from model_executor.kernels import cpu
from tests.support import recurrent_cases
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import Target
from tests.support.marks import slow
from tests.support.recurrent_cases import RECURRENT_CASES, SCANS, step_of

CPU = Target("cpu")


@pytest.fixture(scope="module", params=BUILDS)
def library(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load_recurrent)
        yield


@pytest.mark.compiles
@pytest.mark.parametrize("case", RECURRENT_CASES, ids=str)
def test_a_cpu_kernel_equals_its_reference(library, case):
    case.check(CPU)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["conv", *SCANS])
def test_on_cpu_no_bit_depends_on_the_chunks_or_the_threads(library, name):
    torch.manual_seed(0)
    if name == "conv":
        (inputs, states), options = recurrent_cases.conv_inputs(CPU, 40, 530, 4), ("silu", 1)
    else:
        (inputs, states), options = recurrent_cases.scan_inputs(CPU, 40, **SCANS[name]), (0.7, True)
    op, by_row = CPU.kernel("conv" if name == "conv" else "scan"), 1 if name == "conv" else 5
    results, threads_before = [], torch.get_num_threads()
    for cuts, threads in (([0, 40], 1), ([0, 1, 18, 19, 40], 2), (range(41), 7)):
        own, out = states.clone(), torch.empty(inputs[0 if name == "conv" else 2].shape)
        torch.set_num_threads(threads)
        for start, end in itertools.pairwise(cuts):
            rows = [x if x is None else x[start:end] for x in inputs[:by_row]]
            metadata, *_ = step_of(CPU, [(0, end - start, {end - start - 1: 0})])
            op(*rows, *inputs[by_row:], own, *metadata, out[start:end], *options)
        results.append((out, own[0]))
    torch.set_num_threads(threads_before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16)], ids=str)
@pytest.mark.parametrize("case", RECURRENT_CASES, ids=str)
def test_a_triton_kernel_equals_its_reference(case, dtype):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("Triton's interpreter is off")
    pytest.importorskip("model_executor.kernels.triton")
    case.check(Target("triton", dtype=dtype))

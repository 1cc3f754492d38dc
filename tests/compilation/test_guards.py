"""A guard that is dropped must hold at every size."""

import pytest
import torch

from compilation.errors import CompilationError
from tests.support.toys import assert_equals_eager, compile_toy

pytestmark = pytest.mark.compiles


def above_five(x, weight):
    return x * weight if x.shape[0] > 5 else x - weight


def one_token(x, weight):
    return x - weight if x.shape[0] == 1 else x * weight


def odd(x, weight):
    return x * weight if x.shape[0] % 2 else x - weight


def row_by_row(x, weight):
    return torch.stack([row * weight for row in x])


def only_at_fifty(x, weight):
    return x - weight if x.shape[0] == 50 else x * weight


@pytest.mark.parametrize("mode", [2, 3])
@pytest.mark.parametrize(
    ("function", "size"), [(above_five, 1), (one_token, 1), (odd, 2), (row_by_row, 1), (only_at_fifty, 50)]
)
def test_a_model_that_depends_on_the_size_is_refused(function, size, mode):
    with pytest.raises(CompilationError, match=rf"the model assumes .*tokens.*false at tokens={size}\."):
        compile_toy(function, mode=mode)


def test_the_refusal_names_the_line():
    with pytest.raises(CompilationError, match=r"tokens > 5.*test_guards\.py:\d+ in above_five"):
        compile_toy(above_five)


def test_a_guard_that_holds_at_every_size_is_harmless():
    compiled, _ = compile_toy(only_at_fifty, most_tokens=49)
    assert_equals_eager(compiled, only_at_fifty, sizes=(1, 3, 49))


def test_mode_1_keeps_its_guards_and_counts_the_recompile():
    compiled, report = compile_toy(above_five, mode=1)
    assert_equals_eager(compiled, above_five, sizes=(3, 8, 1, 20))
    assert report.compilations == 2


def test_a_pass_that_depends_on_the_size_is_refused():
    with pytest.raises(CompilationError, match="the pass BranchesOnSize assumes tokens > 5"):
        compile_toy(lambda x, weight: x * weight, custom_passes=["tests.support.toys:BranchesOnSize"])


def test_a_graph_break_is_refused():
    def reads_a_value(x, weight):
        return x * weight if x.sum() > 0 else x

    with pytest.raises(CompilationError, match="cannot be traced as one graph"):
        compile_toy(reads_a_value)


def test_a_tensor_kept_in_a_python_object_is_refused():
    kept = []

    def keeps(x, weight):
        kept.append(x + 1)
        return x * weight

    with pytest.raises(CompilationError, match="store none in Python objects"):
        compile_toy(keeps)

import pytest
import torch

from compilation.errors import CompilationError
from compilation.ops import reference
from tests.support import oracle
from tests.support.engines import start
from tests.support.toys import WIDTH, assert_equals_eager, compile_toy

pytestmark = pytest.mark.compiles

ADD_NORM = {"pass_config": {"fuse_add_rms_norm": True}}


def matches(function, name, **options):
    compiled, report = compile_toy(function, **options)
    assert_equals_eager(compiled, function)
    return report.pass_matches[name]


def test_any_epsilon_matches_and_each_place_keeps_its_own():
    def function(x, weight):
        for eps in (1e-6, 0.5, 3.0):
            x = reference.rms_norm(x + x.sin(), weight, eps)
        return x

    assert matches(function, "fuse_add_rms_norm", **ADD_NORM) == 3


def cubes(x, weight):
    total = x + x.sin()
    return total * torch.rsqrt(total.pow(4).mean(-1, keepdim=True) + 1e-5) * weight


def other_axis(x, weight):
    total = x + x.sin()
    return total * torch.rsqrt(total.pow(2).mean(0, keepdim=True) + 1e-5) * weight


def scaled_sum(x, weight):
    return reference.rms_norm(torch.add(x, x.sin(), alpha=2), weight, 1e-5)


def broadcast_sum(x, weight):
    return reference.rms_norm(x + weight, weight, 1e-5)


def broadcast_row(x, weight):
    return reference.rms_norm(x + weight[None], weight, 1e-5)


def inner_value_escapes(x, weight):
    total = x + x.sin()
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-5)
    return total * scale * weight + scale


def sum_is_read_early(x, weight):
    total = x + x.sin()
    early = total.cos()
    return reference.rms_norm(total, weight, 1e-5) + early


def input_changes_midway(x, weight):
    addend = x.sin()
    total = x + addend
    addend.mul_(3)
    return reference.rms_norm(total, weight, 1e-5) + addend


@pytest.mark.parametrize(
    "function",
    [
        cubes,
        other_axis,
        scaled_sum,
        broadcast_sum,
        broadcast_row,
        inner_value_escapes,
        sum_is_read_early,
        input_changes_midway,
    ],
)
def test_a_near_match_is_left_alone(function):
    assert matches(function, "fuse_add_rms_norm", **ADD_NORM) == 0


def test_only_views_that_change_nothing_are_removed():
    def function(x, weight):
        same = x.view(-1, 2, 4).view(-1, WIDTH).expand(-1, WIDTH)
        return same.narrow(1, 1, WIDTH - 1) * weight[:-1]

    assert matches(function, "eliminate_noops") == 3


def test_a_users_pattern_fires_on_its_own_numbers_only():
    def function(x, weight):
        return (x * 2).sin() * 3 + weight * 2

    assert matches(function, "DoubleByAdding", custom_passes=["tests.support.toys:DoubleByAdding"]) == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("tests.support.toys:ChangesShape", "pass ChangesShape failed.*in place of"),
        ("tests.support.toys:Raises", "pass Raises failed: KeyError"),
        ("tests.support.toys:WIDTH", "not a GraphPass"),
        ("tests.support.toys:Missing", "cannot import"),
    ],
)
def test_a_faulty_pass_is_named(path, message):
    with pytest.raises(CompilationError, match=message):
        compile_toy(lambda x, weight: x * 2, custom_passes=[path])


def test_the_comparison_with_transformers_catches_a_wrong_pass(tiny_llama):
    wrong = {
        "backend": "eager",
        "custom_ops": ["none"],
        "pass_config": {"fuse_add_rms_norm": False},
        "custom_passes": ["tests.support.toys:ForgetsTheResidual"],
    }
    with start(tiny_llama, wrong) as llm:
        assert llm.compile_report().pass_matches["ForgetsTheResidual"] == 6
        results = oracle.generate(llm, oracle.random_prompts([7]))
    with pytest.raises(AssertionError, match="not close"):
        oracle.assert_float32_promise(tiny_llama, results)

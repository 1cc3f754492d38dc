import re

import pytest
import torch
from torch import nn

from tests.support.toys import WIDTH, compile_toy

pytestmark = pytest.mark.compiles


class Layer(nn.Module):
    def __init__(self, power=1):
        super().__init__()
        self.power = power
        self.inner = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, x, extra):
        return self.inner(x).sin() ** self.power + extra


class Narrowing(Layer):
    def forward(self, x, extra):
        return super().forward(x, extra)[:, :1]


class Stack(nn.Module):
    def __init__(self, layers, extra=lambda x, number: x.cos(), order=None):
        super().__init__()
        self.layers, self.extra, self.order = nn.ModuleList(layers), extra, order or range(len(layers))

    def forward(self, x):
        for number in self.order:
            x = x + self.layers[number](x, self.extra(x, number))
        return x


def layers_traced(stack, folder):
    compiled, _ = compile_toy(stack, debug_dump_path=str(folder))
    for size in (1, 5):
        x = torch.randn(size, WIDTH)
        torch.testing.assert_close(compiled(x), stack(x))
    assert not any("forward" in vars(layer) for layer in stack.layers)
    return len(re.findall(r'" = \w+\.sin\(\)', max(folder.rglob("*traced_graph.py")).read_text()))


def test_each_kind_of_layer_is_traced_once_and_keeps_its_own_weights(tmp_path):
    assert layers_traced(Stack([Layer(1 + number % 2) for number in range(6)]), tmp_path) == 2


@pytest.mark.parametrize(
    ("layer", "options", "calls"),
    [
        (Layer, {"extra": lambda x, number: number}, 3),
        (Layer, {"extra": lambda x, number: x.cos() if number else x}, 3),
        (Layer, {"extra": lambda x, number: x[:, :1].cos() if number else x.cos()}, 3),
        (Layer, {"order": [1, 2]}, 2),
        (Narrowing, {}, 3),
    ],
    ids=["numbers", "one-tensor-twice", "other-shapes", "first-unused", "other-result"],
)
def test_alike_layers_that_are_used_differently_are_each_traced(tmp_path, layer, options, calls):
    assert layers_traced(Stack([layer() for _ in range(3)], **options), tmp_path) == calls


def test_layers_may_run_in_any_order_and_more_than_once(tmp_path):
    assert layers_traced(Stack([Layer() for _ in range(3)], order=[2, 0, 1, 0, 1]), tmp_path) == 2

"""A pass, written as the code to look for and the code to put in its place."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from compilation.passes import PassContext, Pattern, PatternPass


class ExpandSilu(PatternPass):
    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        yield Pattern(search=F.silu, replace=lambda x: x * torch.sigmoid(x), examples=[context.example(4, 8)])

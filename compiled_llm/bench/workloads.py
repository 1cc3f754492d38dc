"""The standard workloads: greedy, end-of-sequence ignored, and new random tokens in every repetition."""

import random
from typing import NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    output_tokens: int


_mixed = random.Random(0)
# The (prompt, output) lengths of each request.
WORKLOADS = {
    "single": [(32, 128)],
    "prefill": [(512, 1)],
    "batch": [(128, 64)] * 16,
    "mixed": [(_mixed.randint(32, 256), _mixed.randint(16, 128)) for _ in range(32)],
    "long": [(2048, 64)],
}
WARM_UP = [(40, 4)] * 2


def make_requests(lengths: list[tuple[int, int]], vocab_size: int, rng: random.Random) -> list[Request]:
    return [Request(rng.choices(range(vocab_size), k=prompt), output) for prompt, output in lengths]

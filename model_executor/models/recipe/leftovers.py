"""The work of an imported model that none of our kernels does."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from model_executor.models.recipe.data import Recipe

_VIEWS = {"reshape", "slice", "select", "permute", "expand", "t", "transpose", "clone"}
# Inductor generates no code for these, so each is a call from Python.
_LIBRARY_OPS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "sort", "topk", "cumsum", "convolution"}


@dataclass(frozen=True)
class Leftover:
    """A line of the model's source."""

    file: str
    line: int
    ops: list[str]
    # In a step.
    runs: int
    is_slow: bool


def left_to_aten(recipe: Recipe) -> list[Leftover]:
    """The slow ones come first. A classifier's head runs once for each text, and does not count."""
    ops, runs = defaultdict[tuple[str, int], set[str]](set), Counter[tuple[str, int]]()
    for stage in filter(None, [*recipe.stages, None if recipe.encoder else recipe.tail]):
        body, places = recipe.bodies[stage.body], set()
        for statement in body.statements:
            namespace, name, *_ = [*statement.op.split("."), ""]
            if namespace == "aten" and name not in _VIEWS:
                ops[body.file, statement.line].add(name)
                places.add((body.file, statement.line))
        runs.update(places)
    found = [
        Leftover(*place, sorted(names), runs[place], bool(names & _LIBRARY_OPS))
        for place, names in ops.items()
    ]
    return sorted(found, key=lambda each: (not each.is_slow, each.file, each.line))

"""Divides a cluster among replicas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compilation.errors import ConfigError


class Share(NamedTuple):
    """What Ray sets aside for each replica."""

    cpus: int
    gpus: int


def divide(
    nodes: Sequence[Mapping[str, float]],
    replicas: int,
    ranks: int,
    device: str,
    threads: int | None = None,
    spans_nodes: bool = False,
) -> Share:
    """Replicas get equal shares of the `nodes`' resources: a GPU for each rank, or as many CPUs as fit.

    `threads` is the user's count for each replica. Unless a replica `spans_nodes`, it fits on one.
    """
    kind = "GPU" if device == "cuda" else "CPU"
    counts = [int(node.get(kind, 0)) for node in nodes]

    def fitting(per_rank: int) -> int:
        if spans_nodes:
            return sum(count // per_rank for count in counts) // ranks
        return sum(count // (per_rank * ranks) for count in counts)

    least = max(1, threads // ranks) if kind == "CPU" and threads else 1
    if fitting(least) < replicas:
        remedies = [f"data_parallel_size {fitting(least)} or less"] if fitting(least) else []
        remedies += ["a smaller tensor_parallel_size"] * (ranks > 1) + ["a smaller OMP_NUM_THREADS"] * (
            least > 1
        )
        if not spans_nodes and ranks > 1 and sum(counts) >= replicas * ranks * least:
            remedies.append("distributed_executor_backend ray, whose ranks may be on several nodes")
        remedies.append("more nodes")
        raise ConfigError(
            f"data_parallel_size {replicas} needs {least * ranks} free {kind}s for each replica, but the Ray "
            f"cluster's nodes have {', '.join(map(str, counts))}; use {', or '.join(remedies)}"
        )
    if kind == "GPU":
        return Share(0, ranks)
    per_rank = (
        least if threads else max(size for size in range(1, max(counts) + 1) if fitting(size) >= replicas)
    )
    return Share(per_rank * ranks, 0)


def most_on_a_node(nodes: Sequence[Mapping[str, float]], share: Share, replicas: int) -> int:
    """How many of the replicas Ray may put together, at first or as replacements."""
    kind, each = ("GPU", share.gpus) if share.gpus else ("CPU", share.cpus)
    return min(replicas, max(1, *(int(node.get(kind, 0)) // each for node in nodes)))

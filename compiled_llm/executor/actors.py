"""Ranks as actors of a Ray cluster, on as few machines as will hold them."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import psutil

from compilation.errors import ConfigError
from compiled_llm.config import environment, forks
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.executor.interface import LOOPBACK, SILENCE_SECONDS, Place, RankFailedError, silence_of
from compiled_llm.ray_cluster import masked, ray_cluster

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS, _PULSE_SECONDS = 30, 1
# New weights pass through Ray's object store, which may be far smaller than they are.
_PIECE_BYTES = 16 << 20


class RankActor:
    def __init__(self, rank: int) -> None:
        self._number = rank
        self._pieces: list[bytes] = []

    def settle(self, variables: dict[str, str], folder: str, search_path: list[str]) -> None:
        """Not through a runtime environment, whose values Ray shows in its logs."""
        os.environ.update(variables)
        with contextlib.suppress(OSError):  # another machine may lack it
            os.chdir(folder)
        sys.path += [path for path in search_path if path not in sys.path]

        from compiled_llm.executor.rank import Rank

        self._rank = Rank(self._number)

    def hold(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def answer(self, last_piece: bytes) -> bytes:
        message, self._pieces = b"".join([*self._pieces, last_piece]), []
        return self._rank.answer(message)


class PulseActor:
    def beat(self) -> None:
        pass


class _Pulse:
    """Asks another machine for signs of life, as Ray takes far longer to give up on one that falls silent."""

    def __init__(self, node: dict[str, Any]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._host, strategy = (
            node["NodeManagerAddress"],
            NodeAffinitySchedulingStrategy(node["NodeID"], False),
        )
        self.actor = ray.remote(PulseActor).options(num_cpus=0, scheduling_strategy=strategy).remote()
        self._answer = self.actor.beat.remote()
        # None until the actor has started, which may take any time.
        self._asked: float | None = None

    def check(self) -> None:
        import ray

        waited = 0 if self._asked is None else time.monotonic() - self._asked
        if self._asked is not None and waited < _PULSE_SECONDS:
            return
        if ray.wait([self._answer], timeout=0)[0]:
            self._answer, self._asked = self.actor.beat.remote(), time.monotonic()
        elif waited > SILENCE_SECONDS:
            raise silence_of(f"the node {self._host}")


class RayExecutor:
    def __init__(self, parallel: ParallelConfig, device: str) -> None:
        forks.require_own_ray()
        self._actors: list[Any] = []
        self._pulses: list[_Pulse] = []
        self._group: Any = None
        self._unanswered: list[deque[Any]] = [deque() for _ in range(parallel.world_size)]
        self._killing = threading.Lock()
        self._cluster = contextlib.ExitStack()
        self._cluster.enter_context(ray_cluster(parallel.ray_address))
        try:
            self._start(parallel, device)
        except BaseException:
            self.kill()
            self.close()
            raise

    def send(self, message: bytes) -> None:
        _require_running()
        *starts, last = range(0, len(message), _PIECE_BYTES)
        for start in starts:
            self._on_all("hold", message[start : start + _PIECE_BYTES])
        piece = message[last:]
        for actor, unanswered in zip(self._actors, self._unanswered, strict=True):
            unanswered.append(actor.answer.remote(piece))

    def receive(self, ranks: Collection[int], timeout: float) -> dict[int, bytes]:
        import ray

        _require_running()
        for pulse in self._pulses:
            pulse.check()
        answers, awaited = {}, {self._unanswered[rank][0]: rank for rank in ranks}
        for answer in ray.wait(list(awaited), timeout=timeout)[0] if awaited else ():
            rank = awaited[answer]
            self._unanswered[rank].popleft()
            with _death_of(rank):
                answers[rank] = ray.get(answer)
        return answers

    def kill(self, failure: str | None = None) -> None:
        import ray

        with self._killing:
            # The program may have shut its own Ray down already, and a call would start another.
            if self._group is not None and ray.is_initialized():
                for actor in (*self._actors, *(pulse.actor for pulse in self._pulses)):
                    ray.kill(actor)
                ray.util.remove_placement_group(self._group)
            self._group = None

    def close(self) -> None:
        self._actors, self._pulses, self._unanswered = [], [], []
        self._cluster.close()

    def _start(self, parallel: ParallelConfig, device: str) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        size = parallel.world_size
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        resource = "GPU" if device == "cuda" else "CPU"
        counts = [int(node["Resources"].get(resource, 0)) for node in nodes.values()]
        if size > sum(counts):
            raise _too_few(parallel, f"has {sum(counts)} {resource}s", sum(counts))
        free = int(ray.available_resources().get(resource, 0))
        each = 1 if device == "cuda" else cores_per_rank(size, counts, free)
        self._group = ray.util.placement_group([{resource: each}] * size, strategy="PACK")
        if not self._group.wait(_PLACEMENT_SECONDS):
            free = int(ray.available_resources().get(resource, 0))
            raise _too_few(
                parallel, f"has {free} {resource}s free, and no room for {each} for each rank", free
            )
        placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        # The ranks of a stage exchange the most, so those of a machine get consecutive numbers.
        bundles = sorted(range(size), key=placed.__getitem__)
        hosts = [nodes[placed[bundle]]["NodeManagerAddress"] for bundle in bundles]
        # Ray shows an actor only its own GPU.
        self.places = [Place(host if len(set(hosts)) > 1 else LOOPBACK, _threads_for(each)) for host in hosts]
        needs = {"num_cpus": 0, "num_gpus": 1} if device == "cuda" else {"num_cpus": each}
        actor_class = ray.remote(RankActor)
        for rank, bundle in enumerate(bundles):
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
            self._actors.append(actor_class.options(scheduling_strategy=strategy, **needs).remote(rank))
        self._pulses = [_Pulse(nodes[node]) for node in set(placed.values()) - {_own_node()}]
        variables = environment.for_ranks()
        logger.info("Starting ranks on %s, with %s.", ", ".join(hosts), masked(variables) or "no variables")
        self._on_all("settle", variables, os.getcwd(), list(map(os.path.abspath, sys.path)))

    def _on_all(self, method: str, *arguments: Any) -> None:
        import ray

        for rank, answer in enumerate([getattr(actor, method).remote(*arguments) for actor in self._actors]):
            with _death_of(rank):
                ray.get(answer)


def cores_per_rank(size: int, cores_of_nodes: list[int], free: int) -> int:
    """The most that all ranks can have alike. OMP_NUM_THREADS, if set, limits each."""
    most = min(free // size, _threads_wanted() or free)
    fitting = (each for each in range(most, 1, -1) if sum(cores // each for cores in cores_of_nodes) >= size)
    return next(fitting, 1)


def _threads_wanted() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdigit() else 0


def _threads_for(cpus: int) -> int:
    """Ray counts hardware threads, and a second one on a core only slows the kernels."""
    logical = psutil.cpu_count() or 1
    return (
        cpus if _threads_wanted() else max(1, cpus * (psutil.cpu_count(logical=False) or logical) // logical)
    )


def _own_node() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def _require_running() -> None:
    import ray

    # A call would start another Ray, with none of our settings.
    if not ray.is_initialized():
        raise RankFailedError("Ray was shut down while the engine was using it")


def _too_few(parallel: ParallelConfig, fact: str, most: int) -> ConfigError:
    name, size = parallel.world_size_name, parallel.world_size
    lower = f", or set it to at most {most}" if 0 < most < size else ""
    return ConfigError(f"{name} is {size}, but the Ray cluster {fact}; add machines{lower}")


@contextlib.contextmanager
def _death_of(rank: int) -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        raise RankFailedError(f"rank {rank} died: {error}") from None

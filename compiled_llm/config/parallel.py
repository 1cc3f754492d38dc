"""How an engine spreads over devices."""

from typing import Literal

from compilation.errors import ConfigError
from compilation.options import config, option, runtime_option


@config
class ParallelConfig:
    """Ranks and stages share one copy of the model; replicas hold a copy each."""

    tensor_parallel_size: int = option(
        1, "Ranks that share each layer, with a GPU or a part of the cores each.", minimum=1, aliases=("tp",)
    )
    pipeline_parallel_size: int = option(
        1,
        "Stages that each hold some of the layers, on tensor_parallel_size ranks.",
        minimum=1,
        aliases=("pp",),
    )
    pipeline_layer_partition: list[int] | None = option(
        None, "How many layers each stage holds. Default: so that all have about the same work.", minimum=1
    )
    data_parallel_size: int = runtime_option(
        1, "Replicas of the model on Ray, for `serve` and `run-batch`.", minimum=1, aliases=("dp",)
    )
    num_prefill_replicas: int = runtime_option(
        0, "So many of the replicas only compute prompts, and hand their blocks to the others.", minimum=0
    )
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = runtime_option(
        None,
        "Where the ranks run: uni in the engine's process, mp in processes on its machine, ray on a Ray "
        "cluster. Default: ray for one replica with a ray_address, else uni for one rank and mp for more.",
    )
    ray_address: str | None = runtime_option(
        None,
        "HOST:PORT of a Ray cluster's head, or auto for the cluster that this machine has joined. "
        "Default: a local Ray that stops with the engine.",
    )

    nnodes: int = runtime_option(1, "Machines that share all the ranks equally, without Ray.", minimum=1)
    node_rank: int | None = runtime_option(
        None,
        "This machine's number among nnodes. Default: the first of its replica.",
        minimum=0,
        aliases=("r",),
    )
    master_addr: str = runtime_option(
        "127.0.0.1", "The address of a replica's first node, which listens there for its other nodes."
    )
    master_port: int = runtime_option(29501, "The port at master_addr.", minimum=1, maximum=65535)
    data_parallel_external_lb: bool = runtime_option(
        False, "Run one of the replicas, behind an outside load balancer.", aliases=("dpe",)
    )
    data_parallel_rank: int | None = runtime_option(
        None,
        "Which one. It implies data_parallel_external_lb. Default: from node_rank.",
        minimum=0,
        aliases=("dpn",),
    )
    data_parallel_hybrid_lb: bool = runtime_option(
        False,
        "Run some of the replicas and balance among them, behind an outside load balancer.",
        aliases=("dph",),
    )
    data_parallel_size_local: int | None = runtime_option(
        None,
        "How many replicas run here. Default: an equal share for each of nnodes.",
        minimum=1,
        aliases=("dpl",),
    )
    data_parallel_start_rank: int | None = runtime_option(
        None,
        "The first of them. It implies data_parallel_hybrid_lb. Default: from node_rank.",
        minimum=0,
        aliases=("dpr",),
    )

    @property
    def world_size(self) -> int:
        """The ranks of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size_name(self) -> str:
        """For messages."""
        sizes = [
            name for name in ("tensor_parallel_size", "pipeline_parallel_size") if getattr(self, name) > 1
        ]
        return " times ".join(sizes or ["tensor_parallel_size"])

    @property
    def stage_layers(self) -> tuple[int, ...]:
        """Of a resolved config. It is empty with one stage."""
        return tuple(self.pipeline_layer_partition or ()) if self.pipeline_parallel_size > 1 else ()

    @property
    def nodes_per_replica(self) -> int:
        return max(self.nnodes // self.data_parallel_size, 1)

    @property
    def ranks_per_node(self) -> int:
        """Of one replica."""
        return self.world_size // self.nodes_per_replica

    @property
    def node_in_replica(self) -> int:
        """Node 0 runs the replica's engine, and the others only ranks."""
        return (self.node_rank or 0) % self.nodes_per_replica

    @property
    def replicas(self) -> range:
        """The numbers of those that this command runs."""
        first = self._first_given if self._first_given is not None else self._replicas_of_node.start
        count = 1 if self._is_external else self.data_parallel_size_local or len(self._replicas_of_node)
        return range(first, first + count)

    @property
    def in_process(self) -> bool:
        """Whether the model runs in the engine's own process."""
        if self.distributed_executor_backend is None:
            return self.world_size == 1 and self.ray_address is None
        return self.distributed_executor_backend == "uni"

    def require_in_process(self, action: str) -> None:
        if not self.in_process:
            raise ConfigError(
                f"{action} looks inside the model, which needs it in this process; leave "
                "tensor_parallel_size, pipeline_parallel_size, distributed_executor_backend and "
                "ray_address unset"
            )

    @property
    def _is_external(self) -> bool:
        return self.data_parallel_external_lb or self.data_parallel_rank is not None

    @property
    def _is_hybrid(self) -> bool:
        return self.data_parallel_hybrid_lb or self.data_parallel_start_rank is not None

    @property
    def _first_given(self) -> int | None:
        return self.data_parallel_rank if self._is_external else self.data_parallel_start_rank

    @property
    def _replicas_of_node(self) -> range:
        first = (self.node_rank or 0) * self.data_parallel_size // self.nnodes
        return range(first, first + max(self.data_parallel_size // self.nnodes, 1))

    def __post_init__(self) -> None:
        if self.distributed_executor_backend == "uni" and self.world_size > 1:
            raise ConfigError(
                f"distributed_executor_backend uni runs one rank, but {self.world_size_name} is "
                f"{self.world_size}; use mp or ray"
            )
        for name in ("ray_address", "master_addr"):
            if (address := getattr(self, name)) is not None and not address.strip():
                raise ConfigError(f"{name} is empty; give it a value, or leave it out")
        if (given := self.pipeline_layer_partition) is not None and len(given) != self.pipeline_parallel_size:
            raise ConfigError(
                f"pipeline_layer_partition has {len(given)} stages, but pipeline_parallel_size is "
                f"{self.pipeline_parallel_size}"
            )
        self._check_nodes()
        self._check_balancing()
        if self.num_prefill_replicas >= len(self.replicas):
            raise ConfigError(
                f"num_prefill_replicas is {self.num_prefill_replicas}, which leaves no replica to decode: "
                f"this command runs {len(self.replicas)}"
            )

    def _check_nodes(self) -> None:
        nodes, replicas = self.nnodes, self.data_parallel_size
        if (self.node_rank or 0) >= nodes:
            raise ConfigError(f"node_rank must be below nnodes, which is {nodes}; got {self.node_rank}")
        if nodes > 1 and (self.ray_address or self.distributed_executor_backend == "ray"):
            raise ConfigError("nnodes is for machines without Ray, which places ranks itself; leave one out")
        if replicas % nodes and nodes % replicas:
            raise ConfigError(
                f"data_parallel_size {replicas} neither divides nnodes {nodes} nor is a multiple of it"
            )
        if self.world_size % self.nodes_per_replica:
            raise ConfigError(
                f"nnodes gives a replica {self.nodes_per_replica} nodes, which cannot share its "
                f"{self.world_size} ranks equally; set pipeline_parallel_size to {self.nodes_per_replica}"
            )

    def _check_balancing(self) -> None:
        size, local, own = self.data_parallel_size, self.data_parallel_size_local, self.replicas
        if self._is_external and self._is_hybrid:
            raise ConfigError(
                "data_parallel_external_lb or data_parallel_rank runs one replica, and "
                "data_parallel_hybrid_lb or data_parallel_start_rank runs several; choose one mode"
            )
        if own.stop > size:
            raise ConfigError(
                f"data_parallel_size is {size}, but this node would run the replicas {own.start} to "
                f"{own.stop - 1}; check data_parallel_rank, data_parallel_start_rank and "
                "data_parallel_size_local"
            )
        if self._is_external and (local or 1) > 1:
            raise ConfigError(
                f"data_parallel_size_local is {local}, but the external mode runs one replica; "
                "use data_parallel_hybrid_lb"
            )
        if self._is_external and size > self.nnodes and self.data_parallel_rank is None:
            raise ConfigError(
                "data_parallel_external_lb needs data_parallel_rank, or a node for each replica"
            )
        if self._is_hybrid and size > 1 and self.nnodes == 1 and local is None:
            raise ConfigError("data_parallel_hybrid_lb needs data_parallel_size_local, or nnodes")
        if len(own) < size and not (self._is_external or self._is_hybrid):
            raise ConfigError(
                f"this node would run {len(own)} of {size} replicas, and without Ray one server cannot reach "
                "the others. Serve on each node with data_parallel_hybrid_lb, or give ray_address"
            )
        share = self._replicas_of_node
        is_placed = self.node_rank is None or (own.start in share and own[-1] in share)
        if self.nnodes > 1 and (len(own) > len(share) or not is_placed):
            raise ConfigError(
                f"by nnodes and node_rank, this node has the replicas {share.start} to {share.stop - 1}, "
                f"but the data_parallel options give it {own.start} to {own.stop - 1}"
            )

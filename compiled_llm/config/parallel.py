"""How an engine spreads over devices."""

from typing import Literal

from compilation.errors import ConfigError
from compilation.options import config, option, runtime_option


@config
class ParallelConfig:
    """Ranks share one copy of the model; replicas hold a copy each."""

    tensor_parallel_size: int = option(
        1, "Ranks that share each layer, with a GPU or a part of the cores each.", minimum=1, aliases=("tp",)
    )
    pipeline_parallel_size: int = option(
        1, "Must be 1: layers are not divided into stages.", minimum=1, aliases=("pp",)
    )
    data_parallel_size: int = runtime_option(
        1, "Replicas of the model on Ray, for `serve` and `run-batch`.", minimum=1, aliases=("dp",)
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

    @property
    def in_process(self) -> bool:
        """Whether the model runs in the engine's own process."""
        if self.distributed_executor_backend is None:
            return self.tensor_parallel_size == 1 and self.ray_address is None
        return self.distributed_executor_backend == "uni"

    def require_in_process(self, action: str) -> None:
        if not self.in_process:
            raise ConfigError(
                f"{action} looks inside the model, which needs it in this process; leave "
                "tensor_parallel_size, distributed_executor_backend and ray_address unset"
            )

    def __post_init__(self) -> None:
        if self.pipeline_parallel_size != 1:
            raise ConfigError(
                f"pipeline_parallel_size must be 1; got {self.pipeline_parallel_size}. "
                "To divide a model among devices, use tensor_parallel_size."
            )
        if self.distributed_executor_backend == "uni" and self.tensor_parallel_size > 1:
            raise ConfigError(
                f"distributed_executor_backend uni runs one rank, but tensor_parallel_size is "
                f"{self.tensor_parallel_size}; use mp or ray"
            )
        if self.ray_address is not None and not self.ray_address.strip():
            raise ConfigError("ray_address is empty; give it a value, or leave it out")

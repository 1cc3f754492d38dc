"""How an engine spreads over devices."""

from compilation.option_types import ConfigError
from compilation.options import config, option, options_of


@config
class ParallelConfig:
    """An engine runs on one device, so each size must be 1."""

    tensor_parallel_size: int = option(
        1, "Devices that share each layer.", shapes_code=True, minimum=1, aliases=("tp",)
    )
    pipeline_parallel_size: int = option(
        1, "Stages that the layers are divided into.", shapes_code=True, minimum=1, aliases=("pp",)
    )
    data_parallel_size: int = option(
        1, "Replicas of the model.", shapes_code=False, minimum=1, aliases=("dp",)
    )

    def __post_init__(self) -> None:
        for name in options_of(self):
            if (size := getattr(self, name)) != 1:
                raise ConfigError(f"{name} must be 1, as an engine runs on one device; got {size}")

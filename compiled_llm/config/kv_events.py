"""What `kv_events_config` takes."""

from typing import Literal

from compilation.errors import ConfigError
from compilation.options import config, option


@config
class KVEventsConfig:
    """Where the changes to the prefix cache are published."""

    enable_kv_cache_events: bool = option(False, "Publish the blocks that are stored and removed.")
    publisher: Literal["zmq", "null"] | None = option(None, "null publishes nothing. Default: zmq.")
    endpoint: str = option(
        "tcp://127.0.0.1:5557",
        "The engine binds to it if its host is 127.0.0.1, * or another wildcard, or if it is ipc://. "
        "Otherwise it connects to a subscriber there.",
    )
    replay_endpoint: str | None = option(None, "Where a subscriber can ask for the batches that it missed.")
    buffer_steps: int = option(10_000, "Batches that are kept for replay.", minimum=1, maximum=2**30)
    hwm: int = option(100_000, "Batches that wait for a slow subscriber.", minimum=1, maximum=2**31 - 1)
    max_queue_size: int = option(100_000, "For scripts that pass it. hwm is the only queue.", minimum=0)
    topic: str = option("", "The first frame of each message.")
    data_parallel_rank: int | None = option(
        None, "Labels the batches, and is added to the ports. Default: the replica's number.", minimum=0
    )

    def __post_init__(self) -> None:
        for name in ("endpoint", "replay_endpoint"):
            if (address := getattr(self, name)) is None or address.startswith("ipc://"):
                continue
            port = address.rpartition(":")[2]
            if not (address.startswith("tcp://") and port.isdecimal() and int(port) < 2**16):
                raise ConfigError(
                    f"kv_events_config: {name} must be tcp://HOST:PORT or ipc://PATH; got {address!r}"
                )

    def require_room_for(self, num_replicas: int) -> None:
        """Each replica adds its number to both ports."""
        if not (self.publishes and self.replay_endpoint):
            return
        own, other = (each.rpartition(":") for each in (self.endpoint, self.replay_endpoint))
        if own[0] == other[0] and own[0].startswith("tcp://"):
            ports = int(own[2]), int(other[2])
            if all(ports) and abs(ports[0] - ports[1]) < num_replicas:
                raise ConfigError(
                    f"kv_events_config: each replica adds its number to the ports of endpoint and "
                    f"replay_endpoint, so they must be at least {num_replicas} apart; got {ports[0]} and "
                    f"{ports[1]}"
                )

    @property
    def publishes(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"

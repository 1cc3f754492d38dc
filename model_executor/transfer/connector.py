"""What a tier under the prefix cache has to offer. Imports no torch."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from compilation.errors import ConfigError, suggest
from model_executor.config import KVTransferConfig

Record = bytes | bytearray | memoryview

ZMQ_CONNECTOR = "ZmqConnector"
_FOLDER = "model_executor.transfer.folder:SharedStorageConnector"
# By name, the import path of each class. vLLM has had two names for the one on files.
_CONNECTORS = {
    "SharedStorageConnector": _FOLDER,
    "ExampleConnector": _FOLDER,
    ZMQ_CONNECTOR: "model_executor.transfer.zeromq:ZmqConnector",
}


class KVConnector:
    """Keeps records under keys of 32 bytes. A record is one rank's part of one block, with a checksum.

    The engine calls it from three threads at once, none of which runs steps. It may lose or damage any
    record, and may raise: all of that is a miss. Equal keys have records of equal meaning.
    """

    def __init__(self, config: KVTransferConfig, rank: int) -> None:
        """Each rank makes its own, before the model is loaded. A ValueError refuses the config."""

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """This counts as a use of the records, in this order."""
        raise NotImplementedError

    def load(self, keys: Sequence[bytes], size: int) -> Sequence[Record | None]:
        """A sound record has `size` bytes."""
        raise NotImplementedError

    def store(self, records: Mapping[bytes, Record]) -> None:
        """The records never change, so they can be kept without a copy."""
        raise NotImplementedError

    def remove(self, keys: Sequence[bytes]) -> None:
        """For records that have proved to be bad. Some may not be there."""
        raise NotImplementedError

    def close(self) -> None:
        pass


def register_connector(name: str, class_path: str) -> None:
    if _CONNECTORS.setdefault(name, class_path) != class_path:
        raise ConfigError(f"there is already another KV connector named {name!r}")


def connector_path(config: KVTransferConfig) -> str:
    name = config.kv_connector or ""
    if config.kv_connector_module_path:
        return f"{config.kv_connector_module_path}:{name}"
    if name not in _CONNECTORS:
        hint = ". To offload, set kv_offloading_size" if name == "OffloadingConnector" else ""
        raise ConfigError(
            f"kv_connector must be one of {', '.join(_CONNECTORS)}, or come from a plugin; "
            f"got {name!r}{hint or suggest(name, _CONNECTORS)}"
        )
    return _CONNECTORS[name]


def open_connector(config: KVTransferConfig, rank: int) -> KVConnector:
    path = connector_path(config)
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"kv_connector: cannot import {path!r} ({error})") from error
    if not (isinstance(found, type) and issubclass(found, KVConnector)):
        raise ConfigError(f"kv_connector: {path} is no subclass of {__name__}.KVConnector")
    return found(config, rank)


def extra_config(config: KVTransferConfig, **types: type | tuple[type, ...]) -> dict[str, Any]:
    """The connector's own settings, which may have only these keys and types."""
    for key, value in config.kv_connector_extra_config.items():
        if key not in types:
            raise ConfigError(f"{config.kv_connector} has no setting {key!r}; it takes {', '.join(types)}")
        if not isinstance(value, types[key]):
            raise ConfigError(f"kv_connector_extra_config: {key} cannot be a {type(value).__name__}")
    return config.kv_connector_extra_config

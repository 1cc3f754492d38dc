"""How an engine, or a pool of replicas, reaches the mover of each rank. Imports no torch."""

import hashlib
import itertools
from dataclasses import dataclass

from kv.orders import Orders, Report
from model_executor.control import Command, ModelRunner, T


class _OfEachRank(Command[list[T]]):
    changes_runner = False

    def merge(self, answers: list[list[T]]) -> list[T]:
        return list(itertools.chain(*answers))


@dataclass(frozen=True)
class GetFingerprint(Command[bytes]):
    """Engines share blocks only if this is the same."""

    changes_runner = False

    def run(self, runner: ModelRunner) -> bytes:
        return runner.mover.fingerprint

    def merge(self, answers: list[bytes]) -> bytes:
        """What one rank caches depends on the weights of all."""
        return hashlib.sha256(b"".join(answers)).digest()


@dataclass(frozen=True)
class BeginTransfers(GetFingerprint):
    """For an engine that starts from an empty pool."""

    def run(self, runner: ModelRunner) -> bytes:
        return runner.mover.begin()


@dataclass(frozen=True)
class Exchange(_OfEachRank[Report]):
    orders: Orders

    def run(self, runner: ModelRunner) -> list[Report]:
        return [runner.mover.exchange(self.orders)]


@dataclass(frozen=True)
class GetProducerAddresses(_OfEachRank[str]):
    """Where the ranks' ZmqConnectors listen."""

    def run(self, runner: ModelRunner) -> list[str]:
        return [runner.mover.tiers[-1].connector.address]


@dataclass(frozen=True)
class UseProducers(Command[None]):
    """Has each rank's ZmqConnector fetch from the same rank of these producers."""

    addresses: list[list[str]]
    changes_runner = False

    def run(self, runner: ModelRunner) -> None:
        connector = runner.mover.tiers[-1].connector
        connector.connect([each[connector.rank] for each in self.addresses])

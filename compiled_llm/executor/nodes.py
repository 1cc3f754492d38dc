"""Ranks on several machines without Ray: the first ones in processes here, the others on headless nodes."""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Collection

import zmq

from compilation.errors import ConfigError
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.executor import node_link as link
from compiled_llm.executor.interface import SILENCE_SECONDS, Place, RankFailedError, silence_of
from compiled_llm.executor.processes import ProcessExecutor

logger = logging.getLogger(__name__)


class NodesExecutor:
    """Messages leave by one socket and come back by another, since a socket serves one thread at a time."""

    def __init__(self, parallel: ParallelConfig, device: str) -> None:
        self._parallel, self._each = parallel, parallel.ranks_per_node
        self._facts = link.shared_facts(parallel, device)
        self._identities: dict[int, bytes] = {}
        self._places: dict[int, list[Place]] = {}
        self._answers: dict[int, deque[bytes]] = {
            rank: deque() for rank in range(self._each, parallel.world_size)
        }
        self._pieces, self._sending = link.Pieces(), threading.RLock()
        self._local: ProcessExecutor | None = None
        host, self._sockets = link.master_host(parallel), link.Sockets()
        try:
            self._listen(host)
            self._local = ProcessExecutor(range(self._each), device, host)
            self._places[0] = self._local.places
            self._wait_for_nodes(host)
        except BaseException as error:
            self.kill(str(error) or "it was interrupted")
            self.close()
            raise
        self.places = [place for node in sorted(self._places) for place in self._places[node]]
        self._last_heard = dict.fromkeys(self._identities, time.monotonic())

    def send(self, message: bytes) -> None:
        assert self._local is not None
        for kind, piece in link.in_pieces(message):
            self._tell_all(kind, piece)
        self._local.send(message)

    def receive(self, ranks: Collection[int], timeout: float) -> dict[int, bytes]:
        assert self._local is not None
        local = [rank for rank in ranks if rank < self._each]
        if not any(self._answers.get(rank) for rank in ranks):
            sources = [self._incoming, *(self._local.connections[rank].fileno() for rank in local)]
            zmq.select(sources, [], [], timeout)
        self._read_nodes()
        remote = {rank: self._answers[rank].popleft() for rank in ranks if self._answers.get(rank)}
        return self._local.receive(local, 0) | remote

    def kill(self, failure: str | None = None) -> None:
        with self._sending:
            self._tell_all(link.STOP, link.as_json(failure))
            self._identities = {}
        if self._local is not None:
            self._local.kill()

    def close(self) -> None:
        if self._local is not None:
            self._local.close()
        self._sockets.close()

    def _listen(self, host: str) -> None:
        port = self._parallel.master_port
        try:
            self._outgoing = self._sockets.listening(zmq.ROUTER, host, port)
            self._incoming = self._sockets.listening(zmq.PULL, host, "*")
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot listen on {host}:{port} for the other nodes: {zmq.strerror(error.errno or 0)}. "
                "master_addr must be an address of this machine, the first of its replica, and master_port "
                "must be free"
            ) from None

    def _wait_for_nodes(self, host: str) -> None:
        count, deadline = self._parallel.nodes_per_replica, time.monotonic() + link.JOINING_SECONDS
        logger.info("Waiting on %s:%d for %d more nodes.", host, self._parallel.master_port, count - 1)
        while missing := [node for node in range(count) if node not in self._places]:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"{self._name(missing[0])} has not joined in {link.JOINING_SECONDS} seconds; "
                    "start it with --headless, and the same master_addr and master_port"
                )
            if self._outgoing.poll(500):
                identity, _, hello = self._outgoing.recv_multipart()
                self._greet(identity, **json.loads(hello))

    def _greet(
        self, identity: bytes, node: int, facts: dict[str, object], places: list[list[object]]
    ) -> None:
        """A node that is refused may be put right and started again."""
        faults = [
            f"its {name} is {facts.get(name)}, and the first node's is {value}"
            for name, value in self._facts.items()
            if facts.get(name) != value
        ]
        if faults or node in self._places:
            reason = faults[0] if faults else "another node has joined with its node_rank"
            logger.warning("A node is refused, as %s.", reason)
            self._outgoing.send_multipart([identity, link.REFUSED, link.as_json(reason)])
            return
        self._identities[node], self._places[node] = identity, [Place._make(place) for place in places]
        port = int(self._incoming.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._outgoing.send_multipart([identity, link.WELCOME, link.as_json(port)])
        logger.info("The ranks of %s have joined.", self._name(node))

    def _tell_all(self, kind: bytes, data: bytes | memoryview) -> None:
        with self._sending:
            for identity in self._identities.values():
                self._outgoing.send_multipart([identity, kind, data], copy=False)

    def _read_nodes(self) -> None:
        now = time.monotonic()
        while self._incoming.poll(0):
            sender, *message = self._incoming.recv_multipart()
            rank, node = int(sender), int(sender) // self._each
            self._last_heard[node] = now
            if message[0] == link.FAILED:
                raise RankFailedError(f"on {self._name(node)}, {json.loads(message[1])}")
            if message[0] != link.ALIVE and (answer := self._pieces.add(rank, message)) is not None:
                self._answers[rank].append(answer)
        for node, heard in self._last_heard.items():
            if now - heard > SILENCE_SECONDS:
                raise silence_of(self._name(node))

    def _name(self, node: int) -> str:
        number = self._parallel.replicas.start * self._parallel.nodes_per_replica + node
        return f"node {number} ({self._places[node][0].host})" if node in self._places else f"node {number}"

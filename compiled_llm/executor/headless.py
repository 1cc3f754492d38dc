"""A node that runs only ranks, and carries messages between them and the engine on the first node."""

import contextlib
import json
import logging
import queue
import signal
import socket
import sys
import threading
import time

import zmq

from compilation.errors import ConfigError
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.executor import node_link as link
from compiled_llm.executor.interface import RankFailedError
from compiled_llm.executor.processes import ProcessExecutor
from model_executor.platforms import detect_platform

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5


def run_headless(parallel: ParallelConfig, device: str) -> int:
    """Returns the exit status: 0 once the engine has shut down, and 1 if anything has failed."""
    if not parallel.node_in_replica:
        raise ConfigError(
            "--headless is for the further nodes of a replica that spans several, and this node is a "
            "replica's first, which serves HTTP. Check nnodes and node_rank, or leave --headless out"
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with contextlib.ExitStack() as stack:
        sockets, master = stack.enter_context(contextlib.closing(link.Sockets())), link.master_host(parallel)
        platform, count = detect_platform(device), parallel.ranks_per_node
        if count > platform.device_count():
            raise ConfigError(
                f"this node has {count} ranks, but each needs a {platform.device_noun} and it can use "
                f"{platform.device_count()}"
            )
        ranks = range(parallel.node_in_replica * count, (parallel.node_in_replica + 1) * count)
        local = ProcessExecutor(ranks, platform.name, _own_host(master, parallel.master_port))
        stack.callback(local.close)
        stack.callback(local.kill)
        incoming, lost = sockets.watched(zmq.DEALER, master, parallel.master_port)
        facts = link.shared_facts(parallel, platform.name)
        hello = {"node": parallel.node_in_replica, "facts": facts, "places": local.places}
        incoming.send_multipart([link.HELLO, link.as_json(hello)])
        port = _wait_for_welcome(incoming, lost, f"{master}:{parallel.master_port}")
        logger.info("Joined the engine with the ranks %d to %d.", ranks[0], ranks[-1])
        outgoing, _ = sockets.watched(zmq.PUSH, master, port)
        failure = _Relay(local, incoming, outgoing, lost).run()
    if failure:
        logger.error("Stopping this node, as %s", failure)
    return 1 if failure else 0


def _own_host(master: str, port: int) -> str:
    """The address from which this machine reaches the first node. Nothing is sent."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in master else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, port))
            return probe.getsockname()[0]
    except OSError as error:
        raise ConfigError(f"master_addr {master} cannot be reached: {error.strerror}") from None


def _wait_for_welcome(incoming: zmq.Socket[bytes], lost: zmq.Socket[bytes], address: str) -> int:
    """Returns the port for answers."""
    logger.info("Waiting for the first node at %s.", address)
    ready = zmq.select([incoming, lost], [], [], link.JOINING_SECONDS)[0]
    if not ready:
        raise ConfigError(f"no engine at {address} has taken this node in {link.JOINING_SECONDS} seconds")
    if incoming not in ready:
        raise ConfigError(
            f"{address} has closed the connection. Is COMPILED_LLM_NODE_KEY the same as on the first node, "
            "and is that still running?"
        )
    kind, data = incoming.recv_multipart()
    if kind == link.REFUSED:
        raise ConfigError(f"the first node refuses this one, as {json.loads(data)}")
    return json.loads(data)


class _Relay:
    def __init__(
        self,
        local: ProcessExecutor,
        incoming: zmq.Socket[bytes],
        outgoing: zmq.Socket[bytes],
        lost: zmq.Socket[bytes],
    ) -> None:
        self._local, self._incoming, self._outgoing, self._lost = local, incoming, outgoing, lost
        self._first_rank = b"%d" % min(local.connections)
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def run(self) -> str | None:
        """Returns why the engine or this node has failed, or None."""
        threading.Thread(target=self._hand_over, daemon=True).start()
        try:
            return self._carry()
        except RankFailedError as error:
            self._outgoing.send_multipart([self._first_rank, link.FAILED, link.as_json(str(error))])
            return str(error)
        except BaseException:
            self._outgoing.send_multipart(
                [self._first_rank, link.FAILED, link.as_json("the command was ended")]
            )
            raise

    def _carry(self) -> str | None:
        pieces, ranks, next_beat = link.Pieces(), self._local.connections, 0.0
        sources = [self._incoming, self._lost, *(connection.fileno() for connection in ranks.values())]
        while True:
            ready = zmq.select(sources, [], [], _BEAT_SECONDS)[0]
            if self._incoming in ready:
                message = self._incoming.recv_multipart()
                if message[0] == link.STOP:
                    return (failure := json.loads(message[1])) and f"the engine has stopped: {failure}"
                if (whole := pieces.add(0, message)) is not None:
                    self._messages.put(whole)
            elif self._lost in ready and not self._incoming.poll(100):
                return "the first node has died, or the link to it is cut"
            for rank, answer in self._local.receive(ranks, 0).items():
                for kind, piece in link.in_pieces(answer):
                    self._outgoing.send_multipart([b"%d" % rank, kind, piece])
            if time.monotonic() >= next_beat:
                self._outgoing.send_multipart([self._first_rank, link.ALIVE])
                next_beat = time.monotonic() + _BEAT_SECONDS

    def _hand_over(self) -> None:
        """On a thread of its own, since a busy rank takes no message, and this node must not fall silent."""
        with contextlib.suppress(RankFailedError):  # which `_carry` finds too
            while True:
                self._local.send(self._messages.get())

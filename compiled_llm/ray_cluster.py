"""Finds or starts the Ray cluster that ranks and replicas run on.

Ray's private names are used here only. None is optional: without its patch Ray would leave loopback, so a
name that is gone raises an AttributeError.
"""

import contextlib
import importlib.util
import ipaddress
import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import psutil

from compilation.errors import ConfigError
from compilation.options import MASK

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
# Only requests and text pass through it. Ray's default is 30% of the memory, which the cache needs.
_OBJECT_STORE_BYTES = 256 * 2**20
_LOCAL_ENVIRONMENT = {
    # Ray then takes loopback as the node's address, and its servers listen on nothing else.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # These would make every replica listen on all interfaces.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
    # The rest leaves the cores to the model.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}
# Runs the command in its arguments, which Linux then kills when the parent ends: prctl(PDEATHSIG, SIGKILL).
_END_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)

_lock = threading.Lock()
_session: "_Session | None" = None


def require_ray(*modules: str) -> None:
    """`modules` are further packages of the extra that the caller needs."""
    for module in ("ray", "grpc", *modules):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"replicas and the ray backend need the ray extra, and {module} is missing; "
                "run: pip install 'compiled-llm[ray]'"
            )


@contextlib.contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Uses the Ray that this process has, or else the one at `address` or RAY_ADDRESS, or else starts one.

    Any thread may enter and leave, in any order. The last to leave ends what the first began.
    """
    global _session
    require_ray()
    with _lock:
        # Ray reads this on import. It would drop log lines that differ only in their numbers.
        with _variables({"RAY_DEDUP_LOGS": os.environ.get("RAY_DEDUP_LOGS", "0")}):
            import ray

        if _session is None and not ray.is_initialized():
            _session = _Session(address or os.environ.get("RAY_ADDRESS") or None)
        if session := _session:
            session.users += 1
    try:
        yield
    finally:
        with _lock:
            if session:
                session.users -= 1
                if not session.users:
                    _session = None
                    session.close()


def node_resources(*, free: bool) -> list[dict[str, float]]:
    """Of each node that is alive: all that it has, or what nothing has reserved."""
    import ray
    from ray._private import state

    available = state.available_resources_per_node() if free else {}
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [available.get(node["NodeID"], {}) if free else node["Resources"] for node in alive]


def in_actor() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def take_number(queue: str) -> int:
    """0 for the first actor of this job that names the queue, 1 for the next, and so on."""
    import ray
    from ray.experimental.internal_kv import _internal_kv_put as was_taken

    prefix = f"compiled-llm/{ray.get_runtime_context().get_job_id()}/{queue}"
    return next(n for n in itertools.count() if not was_taken(f"{prefix}/{n}", b"taken", overwrite=False))


def actors_like_this_on_node() -> int:
    """How many actors with this one's CPUs its node has room for. Outside an actor, 1."""
    if not in_actor():
        return 1
    import ray

    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    own = context.get_assigned_resources().get("CPU") or 1
    return max(1, int(node["Resources"].get("CPU", 0) / own))


def masked(variables: dict[str, str]) -> str:
    """Environment variables as a log may show them."""
    return ", ".join(f"{name}={MASK}" for name in sorted(variables))


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """A node started in here listens on loopback only, and contacts no other host."""
    from ray._private import node, ray_constants, utils

    with (
        _variables(_LOCAL_ENVIRONMENT),
        _agents_end_with_node(),
        # Ray read the variable when it was imported. Left on, it finds its address by way of a public host.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # No option stops this process, which asks cloud metadata services where it runs, even with the
        # dashboard and usage reporting off.
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        # The dashboard's agent then loads no modules and opens no ports. In full, it can take longer to
        # start on a busy machine than the node waits for it.
        mock.patch.object(utils, "get_dashboard_dependency_error", lambda: ImportError("not wanted")),
        # The autoscaler has nothing to scale.
        mock.patch.object(node.Node, "start_monitor", lambda *_: None),
    ):
        yield


def _agents_end_with_node() -> contextlib.AbstractContextManager[Any]:
    """When a node is killed, its agent would spend a minute trying to report that to the dead head."""
    from ray._private import services

    if sys.platform != "linux":
        return contextlib.nullcontext()
    name = "_build_python_executable_command_memory_profileable"
    build = getattr(services, name)
    prefix = [sys.executable, "-I", "-S", "-c", _END_WITH_PARENT]
    return mock.patch.object(services, name, lambda *given, **named: [*prefix, *build(*given, **named)])


def confine_serve_replica() -> None:
    """For a replica's constructor. Serve then opens a port on all interfaces, even on a loopback node."""
    import ray
    from ray.serve._private import replica

    address = ipaddress.ip_address(ray.util.get_node_ip_address())
    if address.is_loopback:
        add_port = replica.add_port_to_grpc_server
        host = f"[{address}]" if address.version == 6 else address
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


class _Session:
    """Ray runs from a thread of its own. Linux kills Ray's processes when the thread that started them
    ends, and from the main thread Ray would replace the program's handler of SIGTERM."""

    def __init__(self, address: str | None) -> None:
        self.users = 0
        self._closing = threading.Event()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(address, started), name="ray", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self, address: str | None, started: Future[None]) -> None:
        import ray
        from ray._private import ray_constants

        patches = contextlib.ExitStack()
        try:
            patches.enter_context(_output_on_stderr())
            # With that handler, a SIGTERM prints a native stack trace.
            with mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
                if address is None:
                    _start()
                else:
                    _connect(address)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            self._closing.wait()
        processes = _local_processes()
        ray.shutdown()
        patches.close()
        # Workers and agents would notice only some seconds later that their node is gone.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _output_on_stderr() -> contextlib.AbstractContextManager[Any]:
    """Ray would print its notices among the program's results."""
    from ray._private import worker

    show = worker.print_to_stdstream

    def to_stderr(data: dict[str, Any], *arguments: Any, **options: Any) -> None:
        # Serve's orderly shutdown is reported as a failure of these.
        lines = [line for line in data["lines"] if not line.startswith("Task ServeController.")]
        show(data | {"lines": lines, "is_err": True}, *arguments, **options)

    return mock.patch.object(worker, "print_to_stdstream", to_stderr)


def _start() -> None:
    import ray

    from model_executor.runner.threads import usable_cores

    logger.info("Starting a local Ray on loopback.")
    with confined():
        ray.init(
            "local",
            num_cpus=usable_cores(),
            # A count stops the search for TPUs, which ends at a cloud metadata service.
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _connect(address: str) -> None:
    import grpc  # type: ignore[import-untyped]
    import ray
    from ray._private import ray_constants, services

    advice = "give HOST:PORT of the cluster's head, auto, or no address for a local Ray"
    if "://" in address:
        raise ConfigError(f"ray_address cannot be a URL; got {address!r}; {advice}")
    # The driver takes its address from the node that it runs on, and need not look for one.
    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        try:
            head = services.canonicalize_bootstrap_address(address)
            if head is None:
                raise ValueError("it names no cluster")
            # Ray itself would keep trying for minutes.
            with grpc.insecure_channel(head, [("grpc.enable_http_proxy", 0)]) as channel:
                if not os.environ.get("RAY_USE_TLS"):
                    grpc.channel_ready_future(channel).result(_CONNECT_SECONDS)
            ray.init(head, logging_level=logging.ERROR)
        except grpc.FutureTimeoutError:
            raise ConfigError(f"no Ray cluster answers at {address!r}; {advice}") from None
        except (ValueError, ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise ConfigError(f"cannot join a Ray cluster at {address!r}: {error}; {advice}") from None


def _local_processes() -> list[psutil.Process]:
    """Those of a node that this process started, with their descendants."""
    from ray._private import worker

    node, processes = worker._global_node, []
    for started in node.all_processes.values() if node else ():
        for info in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(info.process.pid)
                processes += [process, *process.children(recursive=True)]
    return processes

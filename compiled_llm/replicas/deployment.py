"""Starts replicas on Ray Serve, and removes them."""

import contextlib
import copy
import logging
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

from compilation.option_types import ConfigError
from compiled_llm import environment
from compiled_llm.chat import load_template
from compiled_llm.config import FrontendConfig
from compiled_llm.engine_args import EngineArgs
from compiled_llm.parallel_config import ParallelConfig
from compiled_llm.ray_cluster import masked, node_resources, ray_cluster, require_ray
from compiled_llm.replicas.pool import Pool
from compiled_llm.replicas.resources import Share, divide

logger = logging.getLogger(__name__)

_FORWARDED = (environment.PREFIX, "HF_", "TORCH", "TRITON_", "NCCL_", "GLOO_", "OMP_")
_DUMP_VARIABLE = "COMPILED_LLM_DEBUG_DUMP_PATH"
# For the resources of replicas that have just ended to come back.
_RELEASE_SECONDS = 10


@contextlib.contextmanager
def deployed(args: EngineArgs) -> Iterator[Pool]:
    """Returns once every replica is ready."""
    require_ray("aiohttp", "opencensus")
    parallel = args.build(ParallelConfig)
    load_template(args.build(FrontendConfig).chat_template)
    device = args.explicit_settings()["device"]
    # A cluster's nodes may have devices and files that this machine lacks, so there the replicas check.
    if not (parallel.ray_address or os.environ.get("RAY_ADDRESS")):
        device = args.create_engine_config().device_config.device
    with ray_cluster(parallel.ray_address), _applications(args, parallel, device) as handles:
        offers = [response.result() for response in [handle.offer.remote() for handle in handles]]
        for offer in offers:
            if isinstance(offer, Exception):
                raise offer
        yield Pool(handles, offers[0])


@contextlib.contextmanager
def _applications(args: EngineArgs, parallel: ParallelConfig, device: str) -> Iterator[list[Any]]:
    """Each replica is an application of its own, since a handle cannot name one of several replicas."""
    import ray
    from ray import serve

    from compiled_llm.replicas.replica import Replica, Setup

    if device == "auto":
        device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    ranks = parallel.tensor_parallel_size
    backend = "uni" if ranks == 1 else parallel.distributed_executor_backend or "mp"
    threads = environment.read("OMP_NUM_THREADS", int)
    share = _share(parallel, device, threads, spans_nodes=backend == "ray")
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_FORWARDED) and name != "COMPILED_LLM_API_KEY"
    }
    logger.info(
        "Starting %d replicas, each with %s. Their environment gets: %s",
        parallel.data_parallel_size,
        f"{share.gpus} GPUs" if share.gpus else f"{share.cpus} CPUs",
        masked(variables) or "nothing",
    )
    # Ranks on Ray reserve their devices themselves.
    reserved = Share(0, 0) if backend == "ray" else share
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": reserved.cpus, "num_gpus": reserved.gpus},
        max_ongoing_requests=100,
        health_check_period_s=2,
        health_check_timeout_s=15,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=5,
        logging_config={"log_level": "ERROR", "enable_access_log": False},
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    lease = ray.util.placement_group([{"memory": 2**20}])
    cpus_per_rank = None if threads else max(1, share.cpus // ranks)
    prefix, targets = f"compiled-llm-{uuid.uuid4().hex[:8]}", []
    for number in range(parallel.data_parallel_size):
        own_args, own_variables = _replica_args(args, number, device, backend), dict(variables)
        if dump := variables.get(_DUMP_VARIABLE) or args.explicit_settings()["debug_dump_path"]:
            own_variables[_DUMP_VARIABLE] = os.path.join(dump, f"replica_{number}")
        setup = Setup(number, own_args, own_variables, os.getcwd(), cpus_per_rank, lease)
        targets.append(serve.RunTarget(deployment.bind(setup), f"{prefix}-{number}", route_prefix=None))
    try:
        # Requests come through our own server, which is bound before anything loads.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
        yield serve.run_many(targets)
    finally:
        ray.util.remove_placement_group(lease)
        _remove([target.name for target in targets])


def _share(parallel: ParallelConfig, device: str, threads: int | None, spans_nodes: bool) -> Share:
    def of(nodes: list[dict[str, float]]) -> Share:
        sizes = parallel.data_parallel_size, parallel.tensor_parallel_size
        return divide(nodes, *sizes, device, threads, spans_nodes)

    of(node_resources(free=False))
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConfigError):
            return of(node_resources(free=True))
        time.sleep(0.2)
    return of(node_resources(free=True))


def _replica_args(args: EngineArgs, number: int, device: str, backend: str) -> EngineArgs:
    settings, own = args.explicit_settings(), copy.copy(args)
    own.data_parallel_size, own.device, own.distributed_executor_backend = 1, device, backend
    vars(own).pop("api_key", None)
    # With one seed, replicas would give a repeated request the same samples. It also makes dummy weights.
    if settings["load_format"] != "dummy":
        own.seed = settings["seed"] + number
    return own


def _remove(names: list[str]) -> None:
    from ray import serve

    status = serve.status()
    if status.proxies or set(status.applications) - set(names):
        # Others use Serve on this cluster.
        for name in names:
            serve.delete(name)
    else:
        serve.shutdown()

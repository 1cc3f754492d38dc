"""Starts replicas on Ray Serve, and removes them."""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

from compilation.errors import ConfigError
from compilation.report import announce
from compiled_llm.chat.templates import load_template
from compiled_llm.config import environment
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.schema import leaves
from compiled_llm.config.seeds import SEED_LIMIT
from compiled_llm.config.server import FrontendConfig
from compiled_llm.ray_cluster import masked, node_resources, ray_cluster, require_ray
from compiled_llm.replicas.pool import Pool
from compiled_llm.replicas.resources import Share, divide, most_on_a_node
from compiled_llm.replicas.split import assign_roles, passes_addresses

logger = logging.getLogger(__name__)

_DUMP_VARIABLE = "COMPILED_LLM_DEBUG_DUMP_PATH"
# For the resources of replicas that have just ended to come back.
_RELEASE_SECONDS = 10


@contextlib.contextmanager
def deployed(args: EngineArgs) -> Iterator[Pool]:
    """Returns once every replica is ready."""
    announce("replicas")
    require_ray("aiohttp", "opencensus")
    parallel = args.build(ParallelConfig)
    load_template(args.build(FrontendConfig).chat_template)
    device = args.explicit_settings()["device"]
    # A cluster's nodes may have devices and files that this machine lacks, so there the replicas check.
    if not (parallel.ray_address or os.environ.get("RAY_ADDRESS")):
        device = args.create_engine_config().device_config.device
    given = args.build(EngineConfig)
    roles = assign_roles(given)
    with ray_cluster(parallel.ray_address), _applications(args, parallel, device, roles) as handles:
        offers = [response.result() for response in [handle.offer.remote() for handle in handles]]
        for offer in offers:
            if isinstance(offer, Exception):
                raise offer
        yield Pool(handles, offers[0], parallel.num_prefill_replicas, passes_addresses(given))


@contextlib.contextmanager
def _applications(
    args: EngineArgs, parallel: ParallelConfig, device: str, roles: list[dict[str, Any]]
) -> Iterator[list[Any]]:
    """Each replica is an application of its own, since a handle cannot name one of several replicas."""
    import ray
    from ray import serve

    from compiled_llm.replicas.replica import Replica, Setup

    if device == "auto":
        device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    ranks = parallel.world_size
    backend = "uni" if ranks == 1 else parallel.distributed_executor_backend or "mp"
    threads = environment.read("OMP_NUM_THREADS", int)
    share = _share(parallel, device, threads, spans_nodes=backend == "ray")
    variables = environment.for_ranks()
    variables |= {name: value for name, value in os.environ.items() if name.startswith("OMP_")}
    logger.info(
        "Starting %d replicas (%s each), with %s.",
        len(parallel.replicas),
        f"{share.gpus} GPU" if share.gpus else f"{share.cpus} CPU",
        masked(variables) or "no variables",
    )
    deployment = serve.deployment(
        Replica,
        ray_actor_options=_reservation(share, backend),
        max_ongoing_requests=100,
        health_check_period_s=2,
        health_check_timeout_s=15,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=5,
        logging_config={"log_level": "ERROR", "enable_access_log": False},
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    lease = ray.util.placement_group([{"memory": 2**20}])
    cpus = None if threads else share.cpus
    together = most_on_a_node(node_resources(free=False), share, len(parallel.replicas))
    prefix, targets = f"compiled-llm-{uuid.uuid4().hex[:8]}", []
    for number, role in zip(parallel.replicas, roles, strict=True):
        own_args, own_variables = replica_args(args, number, device, backend), dict(variables)
        for name, value in role.items():
            setattr(own_args, name, value)
        if dump := variables.get(_DUMP_VARIABLE) or args.explicit_settings()["debug_dump_path"]:
            own_variables[_DUMP_VARIABLE] = os.path.join(dump, f"replica_{number}")
        setup = Setup(number, own_args, own_variables, os.getcwd(), cpus, together, lease)
        targets.append(serve.RunTarget(deployment.bind(setup), f"{prefix}-{number}", route_prefix=None))
    try:
        # Requests come through our own server, which is bound before anything loads.
        serve.start(
            proxy_location="Disabled",
            logging_config={"log_level": "ERROR"},
            # The controller warns about its own use of Ray.
            controller_options={
                "runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore:This API is deprecated"}}
            },
        )
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:
            raise ConfigError(
                "a replica's process failed; each node needs this package, and memory for the model. "
                f"Ray reports: {str(error).strip()[-500:]}"
            ) from None
        yield handles
    finally:
        ray.util.remove_placement_group(lease)
        _remove([target.name for target in targets])


def _share(parallel: ParallelConfig, device: str, threads: int | None, spans_nodes: bool) -> Share:
    def of(nodes: list[dict[str, float]]) -> Share:
        sizes = len(parallel.replicas), parallel.world_size
        return divide(nodes, *sizes, device, threads, spans_nodes)

    of(node_resources(free=False))
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConfigError):
            return of(node_resources(free=True))
        time.sleep(0.2)
    return of(node_resources(free=True))


def _reservation(share: Share, backend: str) -> dict[str, Any]:
    import ray

    if backend != "ray":
        return {"num_cpus": share.cpus, "num_gpus": share.gpus}
    # Ranks on Ray reserve their devices themselves. The replica needs only to see what kind of GPU they have.
    kinds = [name for name in ray.cluster_resources() if name.startswith("accelerator_type:")]
    return {"num_cpus": 0, "resources": dict.fromkeys(kinds[:1] if share.gpus else [], 0.001)}


def replica_args(args: EngineArgs, number: int, device: str, backend: str) -> EngineArgs:
    """What the user set, in flags or in a file, less what concerns only the endpoint."""
    settings = args.explicit_settings()
    values = {name: settings[name] for name in settings.schema.options if settings.is_explicit(name)}
    placing = [name for name in values if name.startswith("data_parallel_")]
    for name in (*placing, "num_prefill_replicas", "nnodes", "node_rank", "ray_address", "api_key", "seed"):
        values.pop(name, None)
    values |= {"device": device, "distributed_executor_backend": backend}
    configs = (*settings.schema.groups, EngineConfig)
    paths = {field.name: path for config in configs for path, field in leaves(config)}
    # With one seed, replicas would give a repeated request the same samples.
    seed = (settings["seed"] + number) % SEED_LIMIT
    return type(args)(seed=seed, **{paths[name]: value for name, value in values.items()})


def _remove(names: list[str]) -> None:
    from ray import serve

    status = serve.status()
    if status.proxies or set(status.applications) - set(names):
        # Others use Serve on this cluster.
        for name in names:
            serve.delete(name)
    else:
        serve.shutdown()

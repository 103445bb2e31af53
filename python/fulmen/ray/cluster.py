"""Builds the Ray Serve application, and runs it."""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fulmen.server.settings import Launch

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# The router passes over a replica that is slow to answer its probe, by default 0.1 s. Computing
# a long prefix again takes longer.
_PROBE_DEADLINES = {
    name: os.environ.get(name, "3")
    for name in (f"RAY_SERVE_{x}QUEUE_LENGTH_RESPONSE_DEADLINE_S" for x in ("", "MAX_"))
}


class Placement(NamedTuple):
    replicas: int
    gpus_each: int


def place(nodes: Sequence[Mapping[str, float]], launch: Launch, count: int | None) -> Placement:
    """A replica's ranks share one node. Without GPUs, each node gets one replica."""
    ranks = launch.options.get("tensor_parallel_size", 1)
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    device = launch.options.get("device", "auto")
    if device == "cpu" or (device == "auto" and not any(gpus)):
        return Placement(count or len(nodes), 0)
    if not (count := count or sum(each // ranks for each in gpus)):
        raise ValueError(f"a replica needs {ranks} GPUs on one node, and the most is {max(gpus)}")
    return Placement(count, ranks)


def _application(launch: Launch, count: int | None) -> Any:
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from fulmen.ray.gateway import Gateway
    from fulmen.ray.replica import Replica

    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in known if node["Alive"]]
    count, gpus = place(nodes, launch, count)
    if not gpus:
        cores = max(int(sum(node.get("CPU", 0) for node in nodes)) // count, 1)
        threads = max(cores // launch.options.get("tensor_parallel_size", 1), 1)
        launch = launch._replace(options={"threads": threads} | launch.options | {"device": "cpu"})
    settings = launch.settings
    router: dict[str, Any] = {"request_router_class": _ROUTER}
    shared: dict[str, Any] = {
        "num_replicas": count,
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
    }
    replicas = serve.deployment(
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        # Past a full batch, a request is better off on another replica than near its prefix.
        max_ongoing_requests=launch.options.get("max_num_seqs", 256),
        request_router_config=RequestRouterConfig(**router),
        health_check_period_s=1,
        **shared,
    )(Replica)
    gateways = serve.deployment(
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": _PROBE_DEADLINES}},
        max_ongoing_requests=settings.max_num_queued_reqs,
        max_queued_requests=settings.max_num_queued_reqs,
        **shared,
    )(Gateway)
    return gateways.bind(replicas.bind(launch, os.getcwd()), count, settings)


def build_app(args: Mapping[str, Any]) -> Any:
    """For Ray Serve's own tools. `args["command"]` is what would follow `fulmen serve`."""
    import shlex

    from fulmen.cli import parse
    from fulmen.server.command import read_launch

    given = parse(["serve", *shlex.split(args["command"])])
    return _application(read_launch(given), given.data_parallel_size)


def _drain() -> None:
    """Ray gives up waiting after a minute, and --shutdown-timeout may be longer."""
    from ray import serve

    while True:
        with contextlib.suppress(TimeoutError):
            serve.delete("fulmen")
            return


def serve_replicas(launch: Launch, address: str, count: int | None) -> int:
    """Runs until a signal. It takes over the process."""
    if address == "local":
        # Whoever reaches Ray's own ports can run code, so they stay on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    settings = launch.settings
    if not settings.port or settings.uds:
        raise ValueError("replicas need a --port other than 0, and no --uds")
    import ray
    from ray import serve

    try:
        # Ray's processes inherit the mask. A supervisor signals the whole process group or cgroup,
        # and they must outlast the drain.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            ray.init(address, include_dashboard=False if address == "local" else None)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        application = _application(launch, count)
        serve.start("HeadOnly", http_options={"host": settings.host, "port": settings.port})
        try:
            serve.run(application, name="fulmen", logging_config={"enable_access_log": False})
            names = ", ".join(settings.served_model_name)
            print(f"Serving {names} on port {settings.port}", file=sys.stderr, flush=True)
            while True:
                signal.pause()
        finally:
            _drain()
    except KeyboardInterrupt:
        return 0
    finally:
        ray.shutdown()

"""Process images on a Ray cluster. Workers read the images; only the driver writes the output directory."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain, repeat, zip_longest
from typing import Any
from unittest.mock import patch

from masklike.batch.executors import PoolExecutor
from masklike.batch.executors.process_pool import open_local_executor
from masklike.batch.executors.worker_warnings import WarningRecorder, WorkerOutput
from masklike.batch.job import Job, Outcome, Task
from masklike.batch.runner import Executor
from masklike.core.cancellation import wait_for_result
from masklike.core.errors import InputError, MasklikeError, ModelError, import_extra

MAX_TASK_RETRIES = 3
_MAX_ACTOR_THREADS = 64  # Fixed before an actor can report its concurrency. Further calls are queued.

logger = logging.getLogger(__name__)


@contextmanager
def open_ray_executor(
    job: Job, process_count: int | None, worker_count: int | None
) -> Iterator[Executor[Task, Outcome]]:
    """Start `worker_count` actors: by default one per GPU, or one per node if the cluster has no GPU."""
    ray = import_ray()
    with _connect_to_cluster(ray), ExitStack() as stack:
        device = job.segmenter.settings.device.partition(":")[0]  # Ray exposes one GPU to each worker.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        worker_count, resources = allocate_workers(nodes, device, worker_count)
        logger.info("Starting %d Ray workers with %s each.", worker_count, resources)
        actor_class = ray.remote(
            max_restarts=-1,
            max_task_retries=MAX_TASK_RETRIES,
            max_concurrency=process_count or _MAX_ACTOR_THREADS,
            **resources,
        )(_Worker)
        job_factory = job.create_factory(device=device)
        actors = [actor_class.remote(job_factory, process_count) for _ in range(worker_count)]
        for actor in actors:
            stack.callback(ray.kill, actor)
        # An actor has one slot per concurrent task. Interleaving spreads a short run over all actors.
        slot_counts = map(_get_result, [actor.get_concurrency.remote() for actor in actors])
        slots = chain.from_iterable(zip_longest(*map(repeat, actors, slot_counts, strict=True)))
        yield PoolExecutor([partial(_process_on_actor, actor) for actor in slots if actor is not None])


def allocate_workers(
    nodes: list[dict[str, float]], device: str, worker_count: int | None
) -> tuple[int, dict[str, float]]:
    """Return the number of workers to start and the resources of each, given the resources of each node."""
    gpu_count = int(sum(node.get("GPU", 0) for node in nodes)) if device in ("auto", "cuda") else 0
    if gpu_count:
        return min(worker_count or gpu_count, gpu_count), {"num_gpus": 1}
    core_counts = [node["CPU"] for node in nodes if node.get("CPU")]
    if device == "cuda" or not core_counts:
        missing = "GPU" if core_counts else "CPU"
        raise InputError(f"The Ray cluster has no {missing}. Add one, or change --device {device}.")
    worker_count = worker_count or len(core_counts)
    cores_per_worker = min(core_counts) / math.ceil(worker_count / len(core_counts))
    # Ray accepts a fraction only below 1.
    return worker_count, {"num_cpus": int(cores_per_worker) or int(1000 * cores_per_worker) / 1000}


def import_ray() -> Any:
    """Import Ray with usage statistics disabled, or raise an `InputError` that names the extra."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    return import_extra("ray", "ray", "Running on Ray")


class _Worker:
    """The Ray actor. It processes tasks in threads or in child processes, which exit with it."""

    def __init__(self, job_factory: Callable[[], Job], process_count: int | None) -> None:
        self._open_executor = lambda: open_local_executor(job_factory(), process_count)
        self._executor: Executor[Task, Outcome] | None = None
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._recorder = WarningRecorder()

    def get_concurrency(self) -> int:
        return self._get_executor().concurrency

    def process(self, task: Task) -> WorkerOutput:
        return self._recorder.run_task(self._get_executor().process, task)

    def _get_executor(self) -> Executor[Task, Outcome]:
        # Opened on first use: Ray would report an error in `__init__` as the death of the actor.
        with self._lock:
            self._executor = self._executor or self._stack.enter_context(self._open_executor())
            return self._executor


def _process_on_actor(actor: Any, task: Task) -> Outcome:
    return _get_result(actor.process.remote(task)).emit_warnings()


def _get_result(object_ref: Any) -> Any:
    """Wait for a task's result, and raise a worker's `MasklikeError` without Ray's wrapper."""
    ray = import_ray()
    try:
        return wait_for_result(object_ref.future())
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), MasklikeError):
            raise cause from None
        raise ModelError(
            f"Ray workers failed repeatedly ({type(error).__name__}). Check that each node has masklike "
            "and enough memory, then run the same command again to resume."
        ) from error


def _connect_to_cluster(ray: Any) -> AbstractContextManager[Any]:
    """Use the caller's connection, the cluster at RAY_ADDRESS, or else a private cluster."""
    if ray.is_initialized():
        return nullcontext()
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    address = os.environ.get("RAY_ADDRESS") or "local"
    try:
        return _start_private_cluster(ray, options) if address == "local" else ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot connect to Ray at {address}. Start it, or unset RAY_ADDRESS.") from error


def _start_private_cluster(ray: Any, options: dict[str, Any]) -> Any:
    """Start Ray on loopback only, with no outbound connections. Ray has no public option for either."""
    with (
        # Otherwise Ray replaces 127.0.0.1 with the external address. Its child processes read the variable.
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # This process starts even with the dashboard and statistics off, and probes cloud metadata servers.
        patch("ray._private.node.Node.start_api_server"),
    ):
        return ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)

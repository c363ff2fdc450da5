"""Answers from one engine per GPU, on Ray Data. The driver keeps INPUT, the journal and OUTPUT to itself."""

import logging
import math
import os
import pickle
import socket
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from mistral_serve.batch.answerer import AnswerAll, Done, Task
from mistral_serve.batch.engine import answering
from mistral_serve.batch.fingerprint import model_fingerprint
from mistral_serve.errors import EngineError, MistralServeError, SetupError
from mistral_serve.llm import LLM
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

# A worker takes two engine batches at once, as this many blocks. A block lasts as long as its slowest row, so with one
# large block the engine would run nearly empty before each next one.
BLOCKS_PER_WORKER = 8
# Ray restarts a dead worker and resends its blocks without limit, which suits nodes that come and go. These end the
# loop where loading the model kills a worker, and where a row does. The second leaves time to download the model.
LOADING_DEATHS = 3
STALL_MINUTES = 60


@dataclass
class Cluster:
    settings: Settings
    workers: int | None = None

    def fingerprint(self) -> list[Any]:
        return model_fingerprint(self.settings)

    @contextmanager
    def start(self) -> Iterator[AnswerAll]:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray
        from ray.data.exceptions import ExecutionTimeoutError

        # With no address, Ray would join whichever cluster was last started on this machine.
        address = os.environ.get("RAY_ADDRESS") or "local"
        if "://" in address:
            raise SetupError(
                f"RAY_ADDRESS is {address}, but Ray Data needs its driver within the cluster. Run this command on one "
                "of the nodes, with RAY_ADDRESS=auto"
            )
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise SetupError(f"Ray did not start (RAY_ADDRESS: {address}): {error}") from error
        try:
            count, needs = plan_workers(ray.cluster_resources(), self.settings.device, self.workers)
            log.info("Loading the model in %s Ray worker(s), on %s.", count, "GPUs" if needs["num_gpus"] else "CPUs")
            yield partial(_answer_all, _portable(self.settings), count, needs)
        except ExecutionTimeoutError as error:
            raise EngineError(
                f"no row was finished in {STALL_MINUTES} minutes: the workers cannot start, or keep dying. Ray's logs "
                "say why. Run the same command again to carry on"
            ) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]  # above it is a traceback
            raise EngineError(f"Ray gave up ({cause}). Run the same command again to carry on") from error
        finally:
            ray.shutdown()


def plan_workers(cluster: dict[str, float], device: str, workers: int | None) -> tuple[int, dict[str, float]]:
    """How many workers, and what each holds. One that asks for more than the cluster has would wait for ever."""
    gpus = 0 if device == "cpu" else int(cluster.get("GPU", 0))
    if device == "cuda" and not gpus:
        raise SetupError("--device is cuda, and the Ray cluster has no GPU")
    workers = workers or gpus or 1
    if 0 < gpus < workers:
        raise SetupError(f"--workers is {workers}, but each needs a GPU of its own and the Ray cluster has {gpus}")
    cpus = min(1, math.floor(100 * cluster.get("CPU", 0) / workers) / 100)
    return workers, {"num_gpus": min(gpus, 1), "num_cpus": cpus}


def _portable(settings: Settings) -> Settings:
    """A worker has another working directory."""
    model = settings.model if Path(settings.model).expanduser().is_dir() else None
    paths = {"model": model, "prepared_dir": settings.prepared_dir}
    absolute = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path}
    return settings.model_copy(update=absolute)


def _answer_all(settings: Settings, workers: int, needs: dict[str, float], tasks: Iterable[Task], done: Done) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = 60 * STALL_MINUTES
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    rows = math.ceil(2 * settings.max_batch_size / BLOCKS_PER_WORKER)
    blocks = []
    remaining = iter(tasks)
    while some_tasks := list(islice(remaining, rows)):
        blocks.append(ray.put(_pack(some_tasks)))  # one at a time, to the object store, which spills to disk
    pool = ray.data.ActorPoolStrategy(
        size=min(workers, len(blocks)),
        max_concurrent_calls_per_actor=BLOCKS_PER_WORKER,
        max_tasks_in_flight_per_actor=BLOCKS_PER_WORKER,
        enable_true_multi_threading=True,
    )
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)  # other nodes may go
    loads = ray.remote(Loads).options(num_cpus=0, scheduling_strategy=here).remote()
    results = ray.data.from_arrow_refs(blocks).map_batches(
        Worker, fn_constructor_args=[settings, loads], compute=pool, batch_size=1, batch_format="pyarrow", **needs
    )
    # No prefetching, which would hold finished rows back from the journal.
    for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in _unpack(block):
            if isinstance(result, MistralServeError):
                raise result
            done(*result)


class Loads:
    """An actor that remembers what a restarted worker cannot: how often it began to load the model and did not end."""

    def __init__(self) -> None:
        self._unfinished: Counter[str] = Counter()

    def begin(self, worker: str) -> int:
        """How many of its earlier loads in a row were cut off."""
        self._unfinished[worker] += 1
        return self._unfinished[worker] - 1

    def end(self, worker: str) -> None:
        del self._unfinished[worker]


class Worker:
    """An error that ends the job is sent as a result, since Ray would wrap it in pages of traceback."""

    def __init__(self, settings: Settings, loads: Any) -> None:
        self._failure = None
        try:
            self._answer_all = _load(settings, loads)
        except Exception as error:  # such as a library that is broken on this node
            cause = error if isinstance(error, MistralServeError) else f"{type(error).__name__}: {error}"
            self._failure = SetupError(f"in a Ray worker on {socket.gethostname()}: {cause}")

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._failure:
            return _pack([self._failure])
        outcomes = []
        try:
            self._answer_all(_unpack(block), lambda row, outcome: outcomes.append((row, outcome)))
        except EngineError as error:
            return _pack([error])
        return _pack(outcomes)


def _load(settings: Settings, loads: Any) -> AnswerAll:
    import ray

    worker = ray.get_runtime_context().get_actor_id()  # a restart keeps it
    if ray.get(loads.begin.remote(worker)) >= LOADING_DEATHS:
        raise SetupError(
            f"it died {LOADING_DEATHS} times in a row while it loaded the model. The usual cause is too little "
            "memory, and Ray's logs say more"
        )
    llm = LLM(settings)
    loads.end.remote(worker)
    return answering(llm)


def _pack(items: list[Any]) -> pa.Table:
    """As one pickle, in which the tasks share their schema."""
    return pa.table({"items": pa.array([pickle.dumps(items)], pa.large_binary())})


def _unpack(block: pa.Table) -> list[Any]:
    return [item for items in block["items"].to_pylist() for item in pickle.loads(items)]

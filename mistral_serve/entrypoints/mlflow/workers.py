"""MLflow's scoring server may start a worker for each CPU core, and each loads the model. A card holds one copy."""

import functools
import logging
import os
import signal
import tempfile
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, Timeout

log = logging.getLogger(__name__)


@functools.cache  # which also keeps the lock until the process ends
def become_the_serving_worker() -> BaseFileLock | None:
    """In that server, wait until no other worker has the model. One that is still loading is given no requests.

    It waits and does not fail, since the server would start a failed worker again, for ever.
    """
    if "__pyfunc_model_path__" not in os.environ:  # how the server tells its workers what to load
        return None
    server = psutil.Process(os.getppid())
    lock = FileLock(Path(tempfile.gettempdir()) / f"mistral-serve-{server.pid}-{server.create_time()}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning("Another worker serves the model, so this one stands by. MLFLOW_MODELS_WORKERS=1 saves its memory.")
        # The server's handlers only take note, so a worker that was told to stop would go on to load the model.
        handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
        lock.acquire(poll_interval=1)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return lock

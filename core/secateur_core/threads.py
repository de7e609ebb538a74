"""Long computations side by side, in threads that stop when the caller does."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """The results in order. After a failure or an interrupt, each thread ends at its next `stop_if_asked`."""
    stop = threading.Event()
    with ThreadPoolExecutor(threads, initializer=setattr, initargs=(_worker, "stop", stop)) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def is_worker() -> bool:
    return hasattr(_worker, "stop")


def stop_if_asked() -> None:
    if is_worker() and _worker.stop.is_set():
        raise CancelledError

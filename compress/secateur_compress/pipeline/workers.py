"""Where probes and trials run: in this process, or on a Dask cluster."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secateur_compress.learning.cores import on_separate_cores
from secateur_compress.pipeline.subject import Recovery, Subject
from secateur_core.errors import SecateurError
from secateur_core.files import scratch_folder

Files = dict[str, bytes]

_CONNECT_SECONDS = 20


@dataclass(frozen=True)
class Order:
    rates: Mapping[str, float]
    start: Path | None
    folder: Path
    final: bool


class LocalWorkers:
    def __init__(self, subject: Subject) -> None:
        self._subject, self.width = subject, subject.threads

    def probes(self, cuts: Sequence[tuple[str, float]]) -> Iterator[float]:
        return (self._subject.probe(*cut) for cut in cuts)

    def trials(self, orders: Sequence[Order]) -> Iterator[Recovery]:
        def run(order: Order) -> Recovery:
            return self._subject.trial(order.rates, order.start, order.folder, order.final)

        return iter(on_separate_cores(run, orders)) if self.width > 1 else map(run, orders)


class ClusterWorkers:
    """Files travel with the tasks, so the workers need no shared disk."""

    def __init__(self, subject: Subject, client: Any) -> None:
        from distributed.protocol import pickle

        self._client = client
        # A task's result can be computed again when its worker dies, which scattered data cannot.
        with warnings.catch_warnings(action="ignore"):
            self._subject = client.submit(pickle.loads, pickle.dumps(subject), pure=False)
        if error := self._subject.exception():
            raise SecateurError(f"A Dask worker cannot load the model, whose code it has to import: {error}")
        self._here, self.width = LocalWorkers(subject), max(1, len(client.nthreads()))

    def _map(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        futures = [self._client.submit(function, self._subject, *call, pure=False) for call in calls]
        return (future.result() for future in futures)

    def probes(self, cuts: Sequence[tuple[str, float]]) -> Iterator[float]:
        return self._map(lambda subject, layer, rate: subject.probe(layer, rate), cuts)

    def trials(self, orders: Sequence[Order]) -> Iterator[Recovery]:
        # The lossless trial needs the parent's files, which only this machine has.
        sent = [order for order in orders if order.rates]
        calls = [(order.rates, _pack(order.start) if order.start else None, order.final) for order in sent]
        results = self._map(_remote_trial, calls)
        for order in orders:
            if order.rates:
                recovery, files = next(results)
                _unpack(files, order.folder)
                yield recovery
            else:
                yield from self._here.trials([order])


Workers = LocalWorkers | ClusterWorkers


@contextmanager
def open_workers(subject: Subject, cluster: str | None) -> Iterator[Workers]:
    if cluster is None:
        yield LocalWorkers(subject)
        return
    from distributed import Client

    try:
        client = Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
        client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise SecateurError(f"No Dask worker answers at {cluster}: {error}") from None
    with client:
        yield ClusterWorkers(subject, client)


def _remote_trial(
    subject: Subject, rates: Mapping[str, float], start: Files | None, final: bool
) -> tuple[Recovery, Files]:
    with scratch_folder() as scratch:
        folder = _unpack({}, scratch / "trial")
        recovery = subject.trial(rates, _unpack(start, scratch / "start") if start else None, folder, final)
        return recovery, _pack(folder)


def _pack(folder: Path) -> Files:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def _unpack(files: Files, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    return folder

"""Where and when a job runs: short ones together on the event loop, long ones on threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from secateur_service.engine import Engine
from secateur_service.scoring import Job

Result = TypeVar("Result")

INLINE_SECONDS = 0.003
"""The longest that scoring holds the event loop. Below it, a thread would cost more than it saves."""
INLINE_BYTES = 256 * 1024
_FULL_BATCH = 600
"""Rows. More would gain little, and would fall out of the CPU's cache before they are encoded."""
_THREADS = 4


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "secateur-scoring")
        self._jobs: list[Job] = []
        self._finishers: list[Callable[[Job], None]] = []
        self._rows = 0
        self._seconds = 0.0

    def _aside(self, work: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return self._loop.run_in_executor(self._threads, work, *arguments)

    async def read(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        """Do work whose time depends on the size of the body alone."""
        return work(body) if len(body) <= INLINE_BYTES else await self._aside(work, body)

    async def serve(
        self, admit: Callable[[bytes], Job], body: bytes, render: Callable[[Job], Result]
    ) -> Result:
        job = await self.read(admit, body)
        if job.seconds > INLINE_SECONDS or len(body) > INLINE_BYTES:
            await self._aside(self._engine.run, [job])
            return await self._aside(render, job)
        done = asyncio.Event()
        self.submit(job, lambda _: done.set())
        await done.wait()
        return render(job)

    def submit(self, job: Job, finish: Callable[[Job], None]) -> None:
        """Run a short job on the event loop, and then call `finish`."""
        # The requests that have already arrived are read first, and join in. None is waited for.
        if not self._jobs:
            self._loop.call_soon(self.run_waiting)
        self._jobs.append(job)
        self._finishers.append(finish)
        self._rows += job.size
        self._seconds += job.seconds
        if self._rows >= _FULL_BATCH or self._seconds >= INLINE_SECONDS:
            self.run_waiting()

    def run_waiting(self) -> None:
        jobs, finishers = self._jobs, self._finishers
        self._jobs, self._finishers, self._rows, self._seconds = [], [], 0, 0.0
        try:
            self._engine.run(jobs)
        finally:
            for job, finish in zip(jobs, finishers, strict=True):
                finish(job)

    def close(self) -> None:
        self._threads.shutdown()

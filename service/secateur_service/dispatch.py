"""Where and when a job runs: short ones together on the event loop, long ones on threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from secateur_service.engine import Engine
from secateur_service.scoring import Job

Result = TypeVar("Result")

_INLINE_SECONDS = 0.003
"""The longest that scoring holds the event loop. Below it, a thread would cost more than it saves."""
_INLINE_BYTES = 256 * 1024
_FULL_BATCH = 32
"""From this many rows on, a request gains nothing by being joined with others."""
_THREADS = 4


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "secateur-scoring")
        self._waiting: deque[tuple[Job, float, asyncio.Future[None]]] = deque()

    def _aside(self, work: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return self._loop.run_in_executor(self._threads, work, *arguments)

    async def read(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        """Do work whose time depends on the size of the body alone."""
        return work(body) if len(body) <= _INLINE_BYTES else await self._aside(work, body)

    async def serve(
        self, admit: Callable[[bytes], Job], body: bytes, render: Callable[[Job], Result]
    ) -> Result:
        job = await self.read(admit, body)
        seconds = job.seconds
        if seconds > _INLINE_SECONDS or len(body) > _INLINE_BYTES:
            return await self._aside(self._finish, job, render)
        if job.layout != "rows" or job.size >= _FULL_BATCH:
            return self._finish(job, render)
        # The requests that the loop has already read get their turn first, and join in. None is waited for.
        if not self._waiting:
            self._loop.call_soon(self._run_waiting)
        done = self._loop.create_future()
        self._waiting.append((job, seconds, done))
        await done
        return render(job)

    def _finish(self, job: Job, render: Callable[[Job], Result]) -> Result:
        self._engine.run([job])
        return render(job)

    def _run_waiting(self) -> None:
        jobs, futures, budget = [], [], _INLINE_SECONDS
        while self._waiting and budget > 0:
            job, seconds, done = self._waiting.popleft()
            jobs.append(job)
            futures.append(done)
            budget -= seconds
        if self._waiting:
            self._loop.call_soon(self._run_waiting)
        try:
            self._engine.run(jobs)
        finally:
            for done in futures:
                if not done.cancelled():
                    done.set_result(None)

    def close(self) -> None:
        self._threads.shutdown()

"""The ASGI application of one worker: access, limits and errors around the routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from secateur_core.clock import SteadyClock
from secateur_core.errors import InputError
from secateur_core.home.store import Store
from secateur_core.settings import Settings
from secateur_service import routes, wire
from secateur_service.access import check_access
from secateur_service.cpus import threads_per_worker
from secateur_service.dispatch import Dispatcher
from secateur_service.engine import Engine
from secateur_service.limits import BODIES_IN_FLIGHT, UPLOAD_SECONDS, Refusal
from secateur_service.replies import Headers, Reply, json_reply
from secateur_service.upkeep import Upkeep

logger = logging.getLogger("secateur")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ADVICE = {
    401: [(b"www-authenticate", b"Bearer"), (b"www-authenticate", b'Basic realm="Secateur"')],
    503: [(b"retry-after", b"1")],
}


class App:
    worker: routes.Worker

    def __init__(self, settings: Settings, on_start: Callable[[routes.Worker], None] | None = None) -> None:
        self._settings = settings
        self._on_start = on_start
        self.token = settings.token.get_secret_value().encode() if settings.token else None
        self.max_body = int(settings.serve.max_body)
        self.free_slots = settings.serve.max_in_flight
        self._free_bytes = BODIES_IN_FLIGHT * self.max_body

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await (
                self._live(receive, send)
                if scope["type"] == "lifespan"
                else send({"type": "websocket.close"})
            )
            return
        try:
            body, status, headers = await self._answer(scope, receive)
        except ConnectionError:
            return
        except Exception as error:
            body, status, headers = self.refuse(error)
        extra = [(b"content-length", b"%d" % len(body))]
        if self.worker.draining:
            extra.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": status, "headers": [*headers, *extra]})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Message, receive: Receive) -> Reply:
        method, path, headers, client = (
            scope["method"],
            scope["path"],
            dict(scope["headers"]),
            scope["client"],
        )
        check_access(self.token, client and client[0], method, path, headers)
        allowed, handler, names = routes.find(path)
        if allowed == "GET" and method in ("GET", "HEAD"):
            return await handler(routes.Call(self.worker, headers, b"", **names))
        if method != allowed:
            return self.refuse(Refusal(405, f"This route takes {allowed}."), (b"allow", allowed.encode()))
        body = await self._read(headers, receive)
        if self.free_slots <= 0:
            raise Refusal(
                503, f"This worker already has {self._settings.serve.max_in_flight} requests in flight."
            )
        self.free_slots -= 1
        self._free_bytes -= len(body)
        try:
            return await handler(routes.Call(self.worker, headers, body, **names))
        finally:
            self.free_slots += 1
            self._free_bytes += len(body)

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "Send the body without Content-Encoding.")
        self._check_room(int(headers.get(b"content-length", 0)))
        message = await receive()
        # Nearly every body arrives in one piece, and needs no timer.
        if message.get("more_body", True):
            return await self._read_rest(message, receive)
        if b"content-length" not in headers:
            self._check_room(len(message["body"]))
        return message["body"]

    async def _read_rest(self, message: Message, receive: Receive) -> bytes:
        chunks, size = [], 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while message["type"] == "http.request":
                    chunks.append(chunk := message["body"])
                    self._check_room(len(chunk), size)
                    size += len(chunk)
                    self._free_bytes -= len(chunk)
                    if not message["more_body"]:
                        return b"".join(chunks)
                    message = await receive()
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None
        finally:
            self._free_bytes += size
        raise ConnectionError

    def _check_room(self, size: int, held: int = 0) -> None:
        if held + size > self.max_body:
            raise Refusal(413, f"The body is larger than the limit of {self.max_body} bytes.")
        if size > self._free_bytes:
            raise Refusal(503, "This worker holds too many large requests already.")

    def refuse(self, error: Exception, *headers: tuple[bytes, bytes]) -> Reply:
        if isinstance(error, Refusal | InputError):
            status, message = getattr(error, "status", 422), str(error)
        else:
            logger.error("A request failed.", exc_info=error)
            status, message = 500, "The service failed. Its log says why."
        self.worker.engine.metrics.refusals.labels(status).inc()
        reply = json_reply(wire.Error(message), status)
        return reply._replace(headers=(*reply.headers, *headers, *_ADVICE.get(status, ())))

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        settings = self._settings
        try:
            threads = threads_per_worker(settings.serve)
            engine = Engine(
                Store(settings.home), settings.serve, settings.name, SteadyClock(), threads, settings.loop
            )
            self.worker = routes.Worker(engine, Dispatcher(engine))
            upkeep = Upkeep(engine)
            upkeep.start()
            if self._on_start:
                self._on_start(self.worker)
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        if not engine.deployments:
            logger.warning(
                "Nothing in %s is served yet. `secateur compress` starts a rollout.", settings.home
            )
        await send({"type": "lifespan.startup.complete"})
        await receive()
        self.worker.dispatcher.close()
        upkeep.stop()
        await send({"type": "lifespan.shutdown.complete"})

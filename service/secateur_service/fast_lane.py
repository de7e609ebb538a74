"""uvicorn's HTTP protocol, with a short cut for the ordinary requests of /v1.

A task, a scope and two ASGI messages cost several times what scoring one row does. So a small, permitted and
valid POST is answered from here. The bytes of anything else are replayed to uvicorn, and so reach `App`.
"""

from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from secateur_core.errors import SecateurError
from secateur_service.access import check_access
from secateur_service.app import App
from secateur_service.dispatch import INLINE_BYTES, INLINE_SECONDS
from secateur_service.engine import Engine, answer
from secateur_service.replies import encode_json
from secateur_service.scoring import Job
from secateur_service.wire import Receipt

_RESPONSE = b"%b%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_UNUSUAL = frozenset({b"expect", b"content-encoding", b"transfer-encoding"})
_ROUTES: dict[bytes, Callable[[Engine, bytes], Job | Receipt]] = {
    b"/v1/predict": Engine.admit_predict,
    b"/v1/rank": Engine.admit_rank,
    b"/v1/feedback": Engine.feedback,
}


class _Declined(Exception):
    """The request is not an ordinary one."""


class _Message:
    """Collects what httptools parses."""

    def __init__(self) -> None:
        self.url: list[bytes] = []
        self.headers: dict[bytes, bytes] = {}
        self.body: list[bytes] = []
        self.begun = 0
        self.complete = False
        self.keep_alive = False
        self.on_url, self.on_body = self.url.append, self.body.append
        self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        self.begun += 1

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_message_complete(self) -> None:
        self.complete, self.keep_alive = True, self.parser.should_keep_alive()

    def clear(self) -> None:
        self.url.clear()
        self.headers.clear()
        self.body.clear()
        self.begun, self.complete = 0, False


class FastLane(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert isinstance(self.config.app, App)
        self._app: App = self.config.app
        self._most_bytes = min(INLINE_BYTES, self._app.max_body)
        self._message = _Message()
        self._held: list[bytes] = []
        """The bytes of the request so far, in case they have to be replayed."""
        self._size = 0
        self._owes_answer = False
        self._uvicorn_is_reading = False
        self._active = False

    def on_message_begin(self) -> None:
        self._uvicorn_is_reading = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._uvicorn_is_reading = False
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        if self._owes_answer:
            # Answers leave in the order of their requests.
            self._app.worker.dispatcher.run_waiting()
        if not self._held and (
            not data.startswith(b"POST /v1/")
            or self._uvicorn_is_reading
            or (self.cycle is not None and not self.cycle.response_complete)
        ):
            super().data_received(data)
            return
        self._held.append(data)
        self._size += len(data)
        self._active = True
        if self.timeout_keep_alive_task is None:
            self.timeout_keep_alive_handler()
        try:
            admitted = self._admit(data)
        except Exception:  # `App` meets the same error, and reports it.
            self._replay()
            return
        if admitted is None:
            return
        self._message.clear()
        self._held, self._size = [], 0
        if isinstance(admitted, Job):
            self._owes_answer = True
            self._app.worker.dispatcher.submit(admitted, self._answer)
        else:
            self._send(200, encode_json(admitted))

    def _admit(self, data: bytes) -> Job | Receipt | None:
        """None while more of the request is to come."""
        message, app, worker = self._message, self._app, self._app.worker
        message.parser.feed_data(data)
        if self._size > self._most_bytes or message.begun > 1 or not _UNUSUAL.isdisjoint(message.headers):
            raise _Declined
        if not message.complete:
            return None
        if not message.keep_alive or worker.draining or app.free_slots <= 0 or self.flow.write_paused:
            raise _Declined
        check_access(app.token, self.client and self.client[0], "POST", "/v1/", message.headers)
        admitted = _ROUTES[b"".join(message.url)](worker.engine, b"".join(message.body))
        if isinstance(admitted, Job) and admitted.seconds > INLINE_SECONDS:
            raise _Declined
        return admitted

    def _replay(self) -> None:
        held, self._held, self._size, self._message = self._held, [], 0, _Message()
        super().data_received(b"".join(held))

    def _answer(self, job: Job) -> None:
        self._owes_answer = False
        try:
            status, body = 200, encode_json(answer(job))
        except SecateurError as error:
            body, status, _ = self._app.refuse(error)
        self._send(status, body)

    def _send(self, status: int, body: bytes) -> None:
        if not self.transport.is_closing():
            headers = b"".join(map(b"%b: %b\r\n".__mod__, self.server_state.default_headers))
            self.transport.write(_RESPONSE % (STATUS_LINE[status], headers, len(body), body))

    def timeout_keep_alive_handler(self) -> None:
        """One timer serves many requests: if any came while it ran, it is set again."""
        if self._active and not self.transport.is_closing():
            self._active = False
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._app.worker.dispatcher.run_waiting()
        if self._held:
            self._replay()
        super().shutdown()

"""The control port: the status page, each version's report, the metrics and the probes. It only reads."""

import contextlib
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST

from secateur.monitoring.metrics import exposition
from secateur.monitoring.overview import Overview, look
from secateur_core.errors import InputError, StoreError
from secateur_core.home.manifest import REPORT
from secateur_core.home.registry import Registry, model_names
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.settings import Settings
from secateur_service.access import check_access
from secateur_service.limits import Refusal
from secateur_service.supervisor import base_url

_HTML, _TEXT = "text/html; charset=utf-8", "text/plain; charset=utf-8"
_MODEL_PATH = re.compile(r"/models/([^/]+)(?:/(v\d+))?/?")


class _Site:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        errors: Callable[[], Mapping[str, int]],
        alive: Callable[[], bool],
    ) -> None:
        self._store, self._settings, self._errors, self._alive = store, settings, errors, alive
        self._views: dict[str, Overview] = {}
        self._logs: dict[str, RolloutLog] = {}

    def get(self, path: str) -> tuple[str, bytes]:
        if path in ("/livez", "/readyz"):
            if not self._alive():
                raise Refusal(503, "The controller is not running.")
            return _TEXT, b"ok\n"
        if path == "/metrics":
            return CONTENT_TYPE_LATEST, self._metrics()
        names = model_names(self._store)
        if path == "/":
            name, version = (
                self._settings.name if self._settings.name in names or not names else names[0],
                None,
            )
        elif (match := _MODEL_PATH.fullmatch(path)) and match[1] in names:
            name, version = match[1], match[2]
        else:
            raise Refusal(404, "There is no such page.")
        log = self._log(name)
        if version:
            return _HTML, log.registry.file(log.registry.manifest(version), REPORT).read_bytes()
        from secateur.status.page import status_page

        view = look(log, self._settings.loop, decisions=30)
        return _HTML, status_page(view, log.registry.manifests(), names, self._settings.loop).encode()

    def _log(self, name: str) -> RolloutLog:
        return self._logs.setdefault(name, RolloutLog(Registry(self._store, name)))

    def _metrics(self) -> bytes:
        """While the store is away the last figures stay, and the time of the last tick shows their age."""
        with contextlib.suppress(StoreError):
            names = model_names(self._store)
            self._views = {name: view for name, view in self._views.items() if name in names}
            for name in names:
                with contextlib.suppress(StoreError):
                    self._views[name] = look(self._log(name), self._settings.loop, decisions=0)
        return exposition(list(self._views.values()), self._errors())


@contextlib.contextmanager
def serving_status(
    store: Store, settings: Settings, errors: Callable[[], Mapping[str, int]], alive: Callable[[], bool]
) -> Iterator[str]:
    """Answer from threads while the block runs, under the same access rule as the service. Yields the URL."""
    site, host, port = _Site(store, settings, errors, alive), settings.serve.host, settings.loop.control_port
    token = settings.token.get_secret_value().encode() if settings.token else None

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            headers = {
                name.lower().encode("latin-1"): value.encode("latin-1")
                for name, value in self.headers.items()
            }
            try:
                check_access(token, self.client_address[0], "GET", path, headers)
                status, (kind, body) = 200, site.get(path)
            except (Refusal, InputError, StoreError) as error:
                status = (
                    error.status
                    if isinstance(error, Refusal)
                    else 404
                    if isinstance(error, InputError)
                    else 503
                )
                kind, body = _TEXT, f"{error}\n".encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("X-Content-Type-Options", "nosniff")
                if status == 401:
                    self.send_header("WWW-Authenticate", 'Basic realm="Secateur: the password is the token"')
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            """Scrapes and probes would drown the controller's decisions."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            # HTTPServer's own would look the host's name up, which can reach a name server.
            socketserver.TCPServer.server_bind(self)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try --host or --control-port."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield base_url(
                settings.model_copy(update={"serve": settings.serve.model_copy(update={"port": port})})
            )
        finally:
            server.shutdown()

"""A loopback relay in front of the test's MinIO, which counts requests and can spoil some."""

import http.client
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.counts["LIST" if "list-type" in self.path else self.command] += 1
        fault = server.faults.pop(0) if self.command == "PUT" and server.faults else None
        status, headers, answer = 503, [], b""
        if fault != "refuse":
            time.sleep(4.5 if fault == "slow" else 0)
            connection = http.client.HTTPConnection(server.target)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            if fault != "lose the answer":
                status, headers, answer = response.status, response.getheaders(), response.read()
            connection.close()
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                if self.command == "HEAD" or name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            if self.command != "HEAD":
                self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def relaying(minio):
    """Yields the server: `url`, `counts` by kind of request, and `faults` for the next writes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.target = minio.environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.url, server.counts, server.faults = f"http://127.0.0.1:{server.server_port}", Counter(), []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

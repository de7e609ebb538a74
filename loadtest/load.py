"""Load on a loopback port: as fast as it is answered (wrk), or at a fixed rate whether or not it is."""

import json
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httptools
import numpy as np
import psutil

CONNECTIONS = 32


@dataclass(frozen=True)
class Burst:
    requests: int
    failed: int
    seconds: float


def closed_loop(port: int, path: str, bodies: Sequence[bytes], seconds: int) -> Burst:
    with tempfile.NamedTemporaryFile() as lines:
        lines.write(b"\n".join(bodies))
        lines.flush()
        script = Path(__file__).with_name("bodies.lua")
        options = ["-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=30s", "-s", str(script)]
        command = ["wrk", *options, f"http://127.0.0.1:{port}{path}", "--", lines.name]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return Burst(**json.loads(output.splitlines()[-1]))


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.parser = httptools.HttpResponseParser(self)
        self.due = 0.0
        self.answered = False

    def on_message_complete(self) -> None:
        self.answered = True


def open_loop(port: int, path: str, bodies: Sequence[bytes], rate: float, seconds: float) -> np.ndarray:
    """Latencies of Poisson arrivals, each from when it was due, so that a stall cannot hide its victims."""
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
    requests = [b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body) for body in bodies]
    connections = [_Connection(port) for _ in range(2 * CONNECTIONS)]
    free, latencies, sent = list(connections), [], 0
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
        gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds))
        due = (time.perf_counter() + 0.1 + gaps.cumsum()).tolist()
        while len(latencies) < len(due):
            now = time.perf_counter()
            if now > due[-1] + 30:
                raise TimeoutError("The server does not keep up with the rate.")
            if free and sent < len(due) and due[sent] <= now:
                connection = free.pop()
                connection.due, connection.answered = due[sent], False
                connection.socket.sendall(requests[sent % len(requests)])
                sent += 1
            # Timers are too coarse for these rates, so this spins.
            for key, _ in selector.select(0):
                connection = key.data
                connection.parser.feed_data(connection.socket.recv(65536))
                if connection.answered and connection not in free:
                    if (status := connection.parser.get_status_code()) != 200:
                        raise RuntimeError(f"A request got the status {status}.")
                    latencies.append(time.perf_counter() - connection.due)
                    free.append(connection)
    for connection in connections:
        connection.socket.close()
    return np.array(latencies)


def tree(pid: int) -> list[psutil.Process]:
    return [root := psutil.Process(pid), *root.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in tree(pid))


def megabytes(pid: int) -> float:
    """Of the whole process tree, with a page that processes share counted in part."""
    return sum(process.memory_full_info().pss for process in tree(pid)) / 1e6

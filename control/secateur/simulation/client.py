"""A small client of the service, for `replay` and the demo. It keeps one connection open."""

import http.client
from typing import Any
from urllib.parse import urlsplit

import msgspec

from secateur_core.errors import InputError, SecateurError
from secateur_core.settings import Settings


class Client:
    def __init__(self, url: str, settings: Settings) -> None:
        try:
            parts = urlsplit(url)
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            self._connection = kind(parts.hostname or "", parts.port, timeout=30)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise InputError(f"{url!r} is not a URL such as http://127.0.0.1:3000.") from None
        self._url, self._prefix = url, parts.path.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}"

    def call(self, path: str, body: object = None) -> Any:
        """POST a body, or without one GET, and return the JSON answer."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            self._connection.request(method, self._prefix + path, data, self._headers)
            response = self._connection.getresponse()
            answer = response.read()
            if response.status == 200:
                return msgspec.json.decode(answer)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            self.close()
            raise SecateurError(f"No usable answer from {self._url}{path}: {error}") from None
        raise SecateurError(
            f"{self._url}{path} answered {response.status}: {answer[:300].decode(errors='replace')}"
        )

    def close(self) -> None:
        self._connection.close()

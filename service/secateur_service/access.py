"""Who may call: loopback peers when there is no token, and whoever has the token when there is one."""

import base64
import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from secateur_service.limits import Refusal

OPEN_PATHS = frozenset({"/livez", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"})


@lru_cache(maxsize=64)
def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_access(
    token: bytes | None, peer: str | None, method: str, path: str, headers: Mapping[bytes, bytes]
) -> None:
    if token is None:
        # A proxy on this machine, or a page in a browser on it, speaks for someone who is not.
        relayed = b"x-forwarded-for" in headers or b"forwarded" in headers
        if relayed or not is_loopback(peer) or (b"origin" in headers and not _local_page(headers[b"origin"])):
            raise Refusal(403, "Without SECATEUR_TOKEN, the service answers only callers on its own machine.")
        if method != "POST" and path not in OPEN_PATHS and _foreign_name(headers.get(b"host", b"")):
            raise Refusal(403, "Without SECATEUR_TOKEN, address the service as localhost or 127.0.0.1.")
    elif path not in OPEN_PATHS and not hmac.compare_digest(_offered(method, headers), token):
        raise Refusal(401, "Send the service's token as `Authorization: Bearer …`.")


def _local_page(origin: bytes) -> bool:
    try:
        return is_loopback(urlsplit(origin.decode()).hostname)
    except ValueError:
        return False


def _foreign_name(host: bytes) -> bool:
    """Any site can point its own name at loopback, and its pages then read without sending an origin."""
    name = re.sub(r"\.?(:\d*)?$", "", host.decode("latin-1").lower(), count=1)
    own = name.endswith(".localhost") or name == socket.gethostname().lower()
    return "." in name and not own and not re.fullmatch(r"[\d.]+|\[.*\]", name)


def _offered(method: str, headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    # A browser can open a page only with a password. It then sends it unasked, so it only allows reading.
    if scheme.lower() == b"basic" and method in ("GET", "HEAD"):
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return b""

"""Where the server listens."""

import ipaddress
import socket
from numbers import Integral

from stockade.core.errors import InputError, require


def is_loopback(host: str) -> bool:
    """From the text alone, since what a name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(host: str, port: int, has_keys: bool) -> None:
    require(isinstance(port, Integral) and 0 <= port < 2**16, f"--port must be from 0 to 65535, not {port}.")
    require(
        has_keys or is_loopback(host),
        f"At --host {host!r} other machines could query the model. Give --api-keys FILE, or leave --host out.",
    )


def listen(host: str, port: int) -> socket.socket:
    family, address = socket.AF_INET6 if ":" in host else socket.AF_INET, host.lower() == "localhost" and "127.0.0.1"
    try:
        listener = socket.create_server((address or host, port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host, or give another --port."
        ) from error
    # Connections inherit it. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

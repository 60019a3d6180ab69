"""Opens the server's socket, and runs uvicorn on it in a background thread."""

import errno
import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner.errors import RunFailed, UserError

_SECONDS_TO_SHUT_DOWN = 3
# A client that reuses a connection just as the server closes it gets an error. Clients drop idle
# connections after 5 to 90 seconds, so they are the first to do so.
_KEEP_ALIVE_SECONDS = 120


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def listening_socket(host: str, port: int, has_key: bool) -> socket.socket:
    """Returns a socket at this address, and refuses one that other machines reach without a key."""
    try:
        places = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(places, key=lambda place: place[0] != socket.AF_INET)
        if not (has_key or is_loopback(str(address[0]))):
            raise UserError(f"--host {host} lets other machines in, so it needs --api-key.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Take another with --port.") from None
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot listen on --host {host} --port {port}: {cause}.") from None
    # Otherwise a response's body would wait until the client has acknowledged its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


@contextmanager
def running(app: Any, listener: socket.socket) -> Iterator[None]:
    """Answers on the socket during the block, and leaves signals to the calling thread."""
    import uvicorn

    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SECONDS_TO_SHUT_DOWN,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise RunFailed("The HTTP server did not start.")
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SECONDS_TO_SHUT_DOWN)

"""Open the listening socket of a local HTTP server."""

import errno
import os
import socket

from masklike.core.errors import InputError


def bind_socket(host: str, port: int) -> socket.socket:
    """Listen on `host` and `port`, or on a free port if it is 0."""
    if not 0 <= port < 2**16:
        raise InputError(f"--port {port} is out of range. Choose a port from 1024 to 65535, or omit --port.")
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        if isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"--host {host} is not an IPv4 address of this computer. Choose one.") from error
        reason = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise InputError(f"Cannot bind port {port}: {reason}. Choose another with --port.") from error
    # Connections inherit this. Nagle's algorithm would delay each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

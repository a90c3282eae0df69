"""Run Label Studio's command in its own environment. Any address but loopback is refused and logged."""

import sys


def refuse_remote_address(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "localhost", "::1"):
        print(f"REFUSED ADDRESS {host}", flush=True)
        raise PermissionError(f"{host} is not a loopback address.")


if __name__ == "__main__":
    sys.addaudithook(refuse_remote_address)
    from label_studio.server import main

    main()

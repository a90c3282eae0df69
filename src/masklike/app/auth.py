"""ASGI middleware that checks the access token, Host, Origin and request size, and sets security headers."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 64 * 2**20
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # Keeps images out of the browser's disk cache.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Requires a token as the first path segment. A cookie would also be sent to other local ports.

    Attributes:
        url: The page's URL, including the token.
        launch_url: A single-use redirect to `url`, because other users can read a browser's command line.
    """

    def __init__(self, app: ASGIApp, port: int) -> None:
        self._app = app
        self._token, self._launch_token = secrets.token_hex(16), secrets.token_hex(16)
        self._allowed_hosts = {f"{name}:{port}".removesuffix(":80") for name in (HOST, "localhost")}
        self.url = f"http://{HOST}:{port}/{self._token}/"
        self.launch_url = f"http://{HOST}:{port}/{self._launch_token}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._intercept_request(Headers(scope=scope), scope["path"]) or self._app
        await app({**scope, "root_path": f"/{self._token}"}, receive, send_with_headers)

    def _intercept_request(self, headers: Headers, path: str) -> Response | None:
        """Return an error or redirect response, or None to pass the request on."""
        host = headers.get("host")
        if host not in self._allowed_hosts or headers.get("origin", f"http://{host}") != f"http://{host}":
            return _create_error_response(
                403, "The Host or Origin is not allowed. Open the address that masklike printed."
            )
        token, slash, _ = path.removeprefix("/").partition("/")
        if secrets.compare_digest(token.encode(errors="replace"), self._launch_token.encode()):
            self._launch_token = secrets.token_hex(16)
            return RedirectResponse(f"/{self._token}/")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return _create_error_response(
                403, "Open the whole address that masklike printed. It changes at each start."
            )
        if not slash:
            return RedirectResponse(f"/{self._token}/")
        if "transfer-encoding" in headers:
            return _create_error_response(
                411, "Chunked requests are not supported. Send a Content-Length header."
            )
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return _create_error_response(
                413, f"The request exceeds {MAX_REQUEST_BYTES >> 20} MB. Send less at a time."
            )
        return None


def _create_error_response(status_code: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status_code)

"""Read tasks and images from one Label Studio server. No request goes anywhere else."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import httpx2

from masklike.core.errors import InputError, MasklikeError

TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"
MAX_RESPONSE_BYTES = 256 << 20
MAX_REDIRECTS = 5
TIMEOUT_SECONDS = 60
PAGE_SIZE = 25
_STORAGE_SCHEMES = ("s3", "gs", "azure-blob")
_TASK_FIELDS = "id,data,annotations,result,was_cancelled,updated_at"  # They also select annotations' fields.
_ANNOTATED_FILTER = {
    "filter": "filter:tasks:total_annotations",
    "operator": "greater",
    "type": "Number",
    "value": 0,
}


class ServerError(MasklikeError):
    """The server is unreachable, fails or rejects the token. Unlike `InputError`, no task is at fault."""


class LabelStudioClient:
    """An authenticated connection. Thread-safe.

    Args:
        url: The server's base URL.
        token: A legacy token or a personal access token.
    """

    def __init__(self, url: str, token: str) -> None:
        self.url, self._token = _parse_base_url(url), token.strip()
        if not re.fullmatch(r"[\w.-]+", self._token, re.ASCII):
            raise InputError(
                f"{TOKEN_VARIABLE} is not set to a token. Copy one from Account & Settings in Label Studio."
            )
        # A personal access token is a JWT refresh token, which is exchanged for short-lived access tokens.
        self._is_refresh_token = self._token.count(".") == 2
        self._authorization = "" if self._is_refresh_token else f"Token {self._token}"
        # With an explicit transport, proxy variables are ignored, so the token never reaches a proxy.
        self._http = httpx2.Client(transport=httpx2.HTTPTransport(), timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self._http.close()

    def check_token(self) -> None:
        """Raise `MasklikeError` unless the server is Label Studio and accepts the token."""
        self._get_json("api/current-user/whoami", "id")

    def get_revision(self, project_id: int) -> str:
        """Return a string that changes when an annotation of the project is created, updated or deleted."""
        page = self._get_task_page(project_id, page=1, page_size=1, include="id,updated_at")
        return json.dumps([page.get("total"), page.get("total_annotations"), page["tasks"]], sort_keys=True)

    def iterate_annotated_tasks(self, project_id: int) -> Iterator[dict[str, Any]]:
        """Yield the tasks that have a submitted annotation, most recently updated first."""
        for number in count(1):
            page = self._get_task_page(
                project_id, page=number, page_size=PAGE_SIZE, fields="all", include=_TASK_FIELDS
            )
            yield from page["tasks"]
            if not page["tasks"] or number * PAGE_SIZE >= page.get("total", 0):
                return

    def download_image(self, image_url: str, task_id: int) -> bytes:
        """Return the content of a URL in a task's data. Raise `InputError` unless this server serves it."""
        scheme, has_scheme, _ = image_url.partition("://")
        if has_scheme and scheme in _STORAGE_SCHEMES:
            encoded = base64.urlsafe_b64encode(image_url.encode()).decode()
            image_url = f"tasks/{task_id}/resolve/?fileuri={encoded}"
        elif not image_url.startswith(("//", self.url.path)):  # It lacks the server's path prefix.
            image_url = image_url.removeprefix("/")
        return self._get_content(self._resolve_url(self.url, image_url))

    def _get_task_page(self, project_id: int, **parameters: Any) -> dict[str, Any]:
        query = {
            "filters": {"conjunction": "and", "items": [_ANNOTATED_FILTER]},
            "ordering": ["-tasks:updated_at"],
        }
        # Without `review`, listing tasks can make the server request predictions, which lists tasks again.
        parameters |= {"project": project_id, "query": json.dumps(query), "review": 1, "resolve_uri": 0}
        return self._get_json("api/tasks/", "tasks", parameters)

    def _get_json(self, path: str, required_key: str, parameters: Any = None) -> dict[str, Any]:
        try:
            content = self._get_content(self.url.join(path).copy_with(params=parameters))
        except InputError as error:
            raise ServerError(f"Cannot read {self.url}{path}: {error}") from error
        return self._parse_json(content, required_key)

    def _parse_json(self, content: bytes, required_key: str) -> dict[str, Any]:
        try:
            document: dict[str, Any] = json.loads(content)
            document[required_key]
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(f"{self.url} does not answer as Label Studio does. Check the URL.") from error
        return document

    def _get_content(self, url: httpx2.URL) -> bytes:
        """GET `url` with the token, following redirects within the server."""
        for _ in range(MAX_REDIRECTS + 1):
            response, content = self._send_authorized(url)
            if response.is_success:
                return content
            if not response.has_redirect_location:
                error_type = ServerError if response.status_code in (429, 502, 503, 504) else InputError
                raise error_type(f"the server answered {response.status_code} for {url.path!r}. Check it.")
            url = self._resolve_url(url, response.headers["location"])
        raise InputError(f"it is redirected more than {MAX_REDIRECTS} times. Check the URL.")

    def _resolve_url(self, base_url: httpx2.URL, reference: str) -> httpx2.URL:
        """Resolve `reference` against `base_url`. Raise `InputError` if the result is outside the server."""
        try:
            url = base_url.join(reference)
        except (httpx2.InvalidURL, ValueError) as error:
            raise InputError("its URL is malformed. Correct the task's data.") from error
        has_same_origin = (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc) and not url.userinfo
        if not has_same_origin or not url.path.startswith(self.url.path) or ".." in url.path.split("/"):
            address = str(url.copy_with(query=None, userinfo=b""))[:100]  # A query may hold a signature.
            raise InputError(
                f"{address!r} is outside {self.url}. "
                "Upload the image to Label Studio, or add it from a storage that Label Studio proxies."
            )
        return url

    def _send_authorized(self, url: httpx2.URL) -> tuple[httpx2.Response, bytes]:
        authorization = self._authorization or self._refresh_authorization()
        response, content = self._send_request("GET", url, headers={"Authorization": authorization})
        if response.status_code == 401 and self._is_refresh_token:
            headers = {"Authorization": self._refresh_authorization()}
            response, content = self._send_request("GET", url, headers=headers)
        if response.status_code == 401:
            raise self._make_token_error()
        return response, content

    def _refresh_authorization(self) -> str:
        url = self.url.join("api/token/refresh/")
        response, content = self._send_request("POST", url, json={"refresh": self._token})
        if response.status_code in (400, 401):
            raise self._make_token_error()
        self._authorization = f"Bearer {self._parse_json(content, 'access')['access']}"
        return self._authorization

    def _send_request(self, method: str, url: httpx2.URL, **options: Any) -> tuple[httpx2.Response, bytes]:
        content = bytearray()
        try:
            with self._http.stream(method, url, follow_redirects=False, **options) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise InputError(f"it is over {MAX_RESPONSE_BYTES >> 20} MiB. Use a smaller file.")
        except httpx2.HTTPError as error:
            raise ServerError(
                f"Cannot reach Label Studio at {self.url} ({error}). Start it, or check the URL."
            ) from error
        return response, bytes(content)

    def _make_token_error(self) -> ServerError:
        return ServerError(
            f"{self.url} rejects the token in {TOKEN_VARIABLE}. Create a personal access token under "
            "Account & Settings, or enable legacy tokens for the organization."
        )


def _parse_base_url(text: str) -> httpx2.URL:
    """Return the server's URL with a trailing slash. A project page's URL is reduced to it."""
    remedy = "Give Label Studio's address without credentials, such as http://localhost:8080."
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL as error:
        raise InputError(f"The URL is malformed. {remedy}") from error
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise InputError(f"The URL is not a plain HTTP or HTTPS address. {remedy}")
    path = re.sub(r"/projects(/\d+(/.*)?|/)?$", "", url.path).rstrip("/")
    return url.copy_with(path=f"{path}/", query=None, fragment=None)

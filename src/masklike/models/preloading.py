"""Compile converted networks in the background while a command imports PyTorch.

Which networks a command needs is known only after that import. So each command records those that it loads,
and the next one with the same settings starts compiling them at once.
"""

import hashlib
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from masklike.core.atomic import write_atomic
from masklike.core.errors import OutputError
from masklike.core.paths import get_cache_directory

if TYPE_CHECKING:
    from masklike.models.compilation import CompileRequest


class Preloader:
    """Hands out preloaded models and records the requests. It does neither until `start_loading` runs."""

    def __init__(self) -> None:
        self._futures: dict[CompileRequest, Future[Any]] = {}
        self._requests: list[CompileRequest] = []
        self._record_name = ""

    def start_loading(self, description: str) -> None:
        """Start compiling the models that the last process with this `description` loaded."""
        self._record_name = f"networks/{hashlib.sha256(ascii(description).encode()).hexdigest()[:24]}.json"
        with suppress(OSError, ValueError, TypeError, ImportError):  # Then nothing is preloaded.
            path = get_cache_directory() / self._record_name
            rows = json.loads(path.read_bytes())
            path.unlink()  # If this process loads nothing, as on a new GPU, the next preloads nothing.
            from masklike.models.compilation import CompileRequest, ModelCompiler

            futures = self._futures = {CompileRequest(*row): Future() for row in rows}

            def compile_models(pending: list[tuple[CompileRequest, Future[Any]]]) -> None:
                while pending:
                    request, future = pending.pop(0)
                    if future.set_running_or_notify_cancel():
                        try:
                            future.set_result(ModelCompiler().compile_model(request))
                        except Exception as error:
                            future.set_exception(error)

            threading.Thread(target=compile_models, args=(list(futures.items()),), daemon=True).start()

    def get_model[T](self, request: CompileRequest, compile_model: Callable[[CompileRequest], T]) -> T:
        """Return the preloaded model for `request`, or else `compile_model(request)`."""
        if self._record_name and request not in self._requests:
            self._requests.append(request)
            with suppress(OutputError):
                write_atomic(get_cache_directory() / self._record_name, json.dumps(self._requests).encode())
        future = self._futures.pop(request, None)
        if future and not future.cancel() and not future.exception():
            return future.result()
        return compile_model(request)


PRELOADER = Preloader()

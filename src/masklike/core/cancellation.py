"""Cooperative cancellation of long-running inference."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar

_POLL_INTERVAL_SECONDS = 0.2
_CANCEL_EVENT: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@contextmanager
def cancel_on(event: threading.Event) -> Iterator[None]:
    """Make `raise_if_cancelled` raise in this thread's block once `event` is set."""
    with _CANCEL_EVENT.set(event):
        yield


def raise_if_cancelled() -> None:
    """Raise `concurrent.futures.CancelledError` if the enclosing `cancel_on` event is set."""
    if (event := _CANCEL_EVENT.get()) and event.is_set():
        raise CancelledError


def wait_for_result[T](future: Future[T]) -> T:
    """Return the future's result, calling `raise_if_cancelled` at intervals while it is pending."""
    while not wait([future], _POLL_INTERVAL_SECONDS).done:
        raise_if_cancelled()
    return future.result()

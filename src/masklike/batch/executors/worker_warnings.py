"""Forward the `MasklikeWarning`s that an image causes in a worker to the parent process."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from masklike.batch.job import Outcome, Task
from masklike.core.errors import MasklikeWarning


class WorkerOutput(NamedTuple):
    outcome: Outcome
    warning_messages: list[str]

    def emit_warnings(self) -> Outcome:
        """Emit the warnings in this process, and return the outcome."""
        for message in dict.fromkeys(self.warning_messages):
            warnings.warn(message, MasklikeWarning, stacklevel=1)
        return self.outcome


class WarningRecorder:
    """Intercepts this process's `MasklikeWarning`s by thread, which `catch_warnings` cannot do.

    Those outside `run_task` are dropped, because the parent emitted them when it created the job.
    """

    def __init__(self) -> None:
        self._thread_state, self._show_warning = threading.local(), warnings.showwarning
        warnings.simplefilter("always", MasklikeWarning)
        warnings.showwarning = self._record_warning

    def run_task(self, process: Callable[[Task], Outcome], task: Task) -> WorkerOutput:
        self._thread_state.messages = []
        return WorkerOutput(process(task), self._thread_state.messages)

    def _record_warning(
        self, message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        if not issubclass(category, MasklikeWarning):
            self._show_warning(message, category, *args, **kwargs)
        elif hasattr(self._thread_state, "messages"):
            self._thread_state.messages.append(str(message))

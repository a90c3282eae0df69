"""The errors that a user can fix. Each message is one line and includes the remedy."""

import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType


class MasklikeError(Exception):
    """The base class of the errors that the command prints without a traceback."""


class InputError(MasklikeError, ValueError):
    """An image, mask, annotation, concept or setting cannot be used."""


class ModelError(MasklikeError):
    """A network cannot be downloaded, loaded or run."""


class OutputError(MasklikeError):
    """Results cannot be written to the requested location."""


class MasklikeWarning(UserWarning):
    """A problem that does not stop the work."""


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise an error that lists the choices unless `value` is one of them."""
    known = list(choices)
    if value not in known:
        raise InputError(f"Unknown {name} {value!r}. Choose one of: {', '.join(map(str, known))}.")


def skip_input_errors[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """Wrap `function` so that an `InputError` becomes a warning and a return value of None."""

    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T | None:
        try:
            return function(*arguments, **keywords)
        except InputError as error:
            warnings.warn(f"Skipped: {error}", MasklikeWarning, stacklevel=2)
            return None

    return wrapper


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the '{extra}' extra. In masklike's checkout, run: pip install \".[{extra}]\""
        ) from error

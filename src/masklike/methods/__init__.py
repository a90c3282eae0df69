"""The segmentation methods. They work on CPU tensors, and never see files, checkpoints or runtimes."""

from collections.abc import Mapping
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin, get_type_hints

from masklike.core.errors import InputError, check_choice
from masklike.core.settings import METHODS
from masklike.methods.base import Method

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MISSING_OPTIONS = {"cascade": False}  # A concept that lacks one was calibrated with this value.


def create_method(name: str, options: Mapping[str, object]) -> Method[Any]:
    """Instantiate the method `name`. Option values may be strings, which are parsed to the field's type."""
    method_class = resolve_name(f"masklike.methods.{METHODS[name]}")
    types = get_type_hints(method_class)
    for option in options:
        check_choice(f"option of {name}", option, [field.name for field in fields(method_class)])
    return method_class(**{key: _parse_option(key, value, types[key]) for key, value in options.items()})


def restore_method(name: str, stored_options: Mapping[str, object]) -> Method[Any]:
    """Instantiate the method with a concept's options. Those of removed stages are dropped."""
    known = {field.name for field in fields(resolve_name(f"masklike.methods.{METHODS[name]}"))}
    options = {**_MISSING_OPTIONS, **stored_options}
    return create_method(name, {key: value for key, value in options.items() if key in known})


def _parse_option(option: str, value: object, option_type: Any) -> object:
    text = str(value).lower()
    if option_type is bool:
        check_choice(f"value of {option}", text, _BOOLEANS)
        return _BOOLEANS[text]
    if get_origin(option_type) is Literal:
        check_choice(f"value of {option}", text, get_args(option_type))
        return text
    try:
        return option_type(text)
    except ValueError:
        expected = "an integer" if option_type is int else "a number"
        raise InputError(f"The option {option} is {value!r}. Give {expected}.") from None

"""Load JSON, XML, YAML and text within limits on size and nesting."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import yaml
from defusedxml.ElementTree import iterparse
from PIL import ImageColor

from masklike.core.errors import InputError

MAX_DOCUMENT_BYTES = 512 << 20
MAX_LIST_BYTES = 16 << 20  # Class lists, and one image's YOLO labels.
MAX_XML_DEPTH = 64
MAX_JSON_DEPTH = 1000
_NESTING_MESSAGE = "it is nested too deeply to be an annotation file. Export the annotations again."


class _FileInputError(InputError):
    """An `InputError` whose message already names its file."""


@contextmanager
def translate_parse_errors(path: Path, image: str = "") -> Iterator[None]:
    """Convert I/O and parsing errors into a one-line `InputError` that names `path` and `image`."""
    prefix = f"Cannot read {path}{f' for {image}' if image else ''}:"
    try:
        yield
    except _FileInputError:
        raise
    except InputError as error:
        raise _FileInputError(f"{prefix} {error}") from error
    except OSError as error:
        raise _FileInputError(f"{prefix} {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise _FileInputError(f"{prefix} it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise _FileInputError(f"{prefix} {_NESTING_MESSAGE}") from error
    except MemoryError as error:
        raise _FileInputError(f"{prefix} memory ran out. Export fewer images.") from error
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError, OverflowError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise _FileInputError(
            f"{prefix} it is malformed ({detail[:200]}). Export the annotations again."
        ) from error


def load_json(path: Path) -> Any:
    """Parse a JSON file with at most `MAX_JSON_DEPTH` levels of nesting."""
    data = _check_file_size(path, MAX_DOCUMENT_BYTES).read_bytes()
    document = json.loads(data)
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding).encode()
    # The parser's own limit depends on the Python version and on the stack size.
    if _measure_json_depth(data) > MAX_JSON_DEPTH:
        raise InputError(_NESTING_MESSAGE)
    return document


def _measure_json_depth(data: bytes) -> int:
    """Return the maximum nesting depth of valid UTF-8 JSON."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    tokens = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    is_quote = tokens == ord('"')
    brackets = tokens[~(is_quote | np.logical_xor.accumulate(is_quote))]
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


def load_xml(path: Path) -> Element:
    """Return the root element. Entities and external references are rejected."""
    depth = 0
    with _check_file_size(path, MAX_DOCUMENT_BYTES).open("rb") as file:
        for event, element in iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise InputError(_NESTING_MESSAGE)
            root = element
    return root


def load_yaml(path: Path) -> Any:
    """Load all scalars as strings, so that 'no' and '007' are valid class names."""
    try:
        return yaml.load(_check_file_size(path, MAX_LIST_BYTES).read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error


def load_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a text file."""
    with translate_parse_errors(path):
        data = _check_file_size(path, MAX_LIST_BYTES).read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()  # Obeys a byte order mark.
    return [line.strip() for line in lines if line.strip()]


def parse_class_name(value: Any) -> str:
    """Return `value` as an NFC string. Some tools write numbers, and macOS decomposes accents."""
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("a class has no name")
    return unicodedata.normalize("NFC", str(value).strip())


def parse_class_id(value: Any) -> int | None:
    """Return an id that is an integer or a string of digits, and None for any other."""
    with suppress(ValueError):
        return int(str(value).removesuffix(".0"))
    return None


def parse_color(value: Any) -> str | None:
    """Return a CSS color or an (R, G, B) sequence as #rrggbb, and None for any other value."""
    with suppress(ValueError, TypeError):
        rgb = ImageColor.getrgb(value.strip()) if isinstance(value, str) else value
        red, green, blue = map(int, rgb[:3])
        return f"#{bytes([red, green, blue]).hex()}"
    return None


def _check_file_size(path: Path, max_bytes: int) -> Path:
    if path.stat().st_size > max_bytes:
        raise InputError(f"it is over the limit of {max_bytes >> 20} MiB. Export fewer images.")
    return path

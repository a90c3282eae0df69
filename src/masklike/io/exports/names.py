"""Sanitize file and class names for paths and for formats that restrict characters."""

import re
import zlib
from collections.abc import Collection, Sequence

# Controls, line separators and undecodable bytes: XML cannot hold them, and they break lists of names.
UNPRINTABLE_PATTERN = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"
_INVALID_IN_PATH = re.compile(rf"{UNPRINTABLE_PATTERN}|\\|^\s|\s$|^\.*$|^[A-Za-z]:")
_MAX_COMPONENT_BYTES = 230  # File systems allow 255, and extensions and numbers are added.


def sanitize_stem(stem: str) -> str:
    """Return a relative path that stays inside its directory. Distinct stems stay distinct."""
    return "/".join(map(_sanitize_component, stem.split("/")))


def _sanitize_component(part: str) -> str:
    sanitized = _INVALID_IN_PATH.sub("_", part).encode()[:_MAX_COMPONENT_BYTES].decode(errors="ignore")
    return part if sanitized == part else f"{sanitized}-{zlib.crc32(part.encode(errors='surrogatepass')):08x}"


def get_class_directories(classes: Sequence[str]) -> dict[str, str]:
    """Map each class to a directory name: its number, then its letters and digits."""
    slugs = (re.sub(r"[^\w-]+", "_", name)[:50].strip("_") for name in classes)
    directories = (f"{number}_{slug}".rstrip("_") for number, slug in enumerate(slugs, 1))
    return dict(zip(classes, directories, strict=True))


def sanitize_class_names(
    classes: Sequence[str], invalid_pattern: str, reserved: Collection[str] = ()
) -> dict[str, str]:
    """Map each class to a distinct name in which `_` replaces matches of `invalid_pattern`."""
    names: dict[str, str] = {}
    used_names = {*classes, *reserved}
    for name in classes:
        sanitized = re.sub(invalid_pattern, "_", name)
        while (sanitized != name or name in reserved) and sanitized in used_names:
            sanitized += "_"
        used_names.add(sanitized)
        names[name] = sanitized
    return names

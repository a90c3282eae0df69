"""Select a decoder from a file's content, and cache open multi-frame files."""

import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from masklike.core.errors import InputError, MasklikeError
from masklike.io.decoders.animation import AnimationReader, may_be_animated
from masklike.io.decoders.dicom import DicomReader
from masklike.io.decoders.raw_image import FrameReader, RawImage
from masklike.io.decoders.still import read_heic, read_still
from masklike.io.decoders.tiff import TiffReader
from masklike.io.decoders.video import VideoReader
from masklike.io.read_options import ReadOptions, format_option_name

STILL_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm"}
)
ANIMATION_SUFFIXES = frozenset({".png", ".apng", ".gif", ".webp", ".avif"})  # Most such files have one frame.
TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".svs", ".ndpi", ".qptiff"})
DICOM_SUFFIXES = frozenset({".dcm", ".dicom", ".ima"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv"})

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_HEADER_SIZE = 4096
_MAX_OPEN_READERS = 4
_CACHE_LOCK = threading.Lock()

type ReaderFactory = Callable[[Path, ReadOptions], FrameReader]


def decode_frame(path: Path, index: int | None, options: ReadOptions, min_side: int | None) -> RawImage:
    """Decode one upright frame. If `index` is None, decode `options.page` or the only frame."""
    header = read_header(path)
    open_reader = _select_reader(path, header)
    if open_reader is None and may_be_animated(header):
        is_animated = (index or 0) > 0 or _count_animation_frames(path, options) > 1
        open_reader = AnimationReader if is_animated else None
    if open_reader is None:
        validate_index(index or 0, 1)
        if header[4:12] in _HEIC_BRANDS and b"avif" not in header[:32]:
            return read_heic(path, options)
        with path.open("rb") as file:
            return read_still(file, options, min_side)
    if index is None:
        with closing(open_reader(path, options)) as reader:
            page = options.page if reader.frame_count > 1 else 0
            return reader.read_frame(validate_index(page, reader.frame_count), options)
    shared = _open_shared_reader(open_reader, path, options)
    with shared.lock:
        return shared.reader.read_frame(validate_index(index, shared.reader.frame_count), options)


def read_frame_time(path: Path, index: int, options: ReadOptions) -> float | None:
    """Return the seconds from a video's first frame to frame `index`, or None if the file is no video."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return None
    reader = _open_shared_reader(VideoReader, path, options).reader
    return reader.get_frame_time(index) if isinstance(reader, VideoReader) else None


def count_file_frames(path: Path, options: ReadOptions) -> int:
    """Count a file's frames without decoding them."""
    header = read_header(path)
    open_reader = _select_reader(path, header)
    if open_reader is None:
        return _count_animation_frames(path, options) if may_be_animated(header) else 1
    with closing(open_reader(path, options)) as reader:
        return reader.frame_count


def may_have_several_frames(path: str) -> bool:
    """Return False if the suffix or first bytes rule out several frames. Fast enough to call per input."""
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122
    if suffix not in ANIMATION_SUFFIXES:
        return suffix not in STILL_SUFFIXES
    try:
        # O_NONBLOCK keeps a FIFO from blocking. O_BINARY exists only on Windows.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        try:
            return may_be_animated(os.read(descriptor, _HEADER_SIZE))
        finally:
            os.close(descriptor)
    except OSError:  # Decoding the file reports the error.
        return False


def is_dicom(path: Path) -> bool:
    """Return whether a file has a DICOM signature."""
    try:
        return _select_reader(path, read_header(path)) is DicomReader
    except OSError, InputError:
        return False


def is_tiff(path: Path) -> bool:
    """Return whether a file has a TIFF suffix and signature."""
    return path.suffix.lower() in TIFF_SUFFIXES and _select_reader(path, read_header(path)) is TiffReader


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any exception from reading `name` to a one-line `InputError` with a remedy."""
    try:
        yield
    except _ReadError:  # An inner reader has named the file.
        raise
    except MasklikeError as error:
        raise _ReadError(f"Cannot read {name}: {error}") from error
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise _ReadError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except MemoryError as error:
        raise _ReadError(f"Cannot read {name}: memory ran out. Give a smaller copy.") from error
    except Exception as error:  # Decoders raise every kind of error on a damaged file.
        detail = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise _ReadError(
            f"Cannot read {name}: it is damaged or of an unsupported kind ({detail}). "
            "Copy or save it again from its source."
        ) from error


class _ReadError(InputError):
    """An error whose message names the file that cannot be read."""


class _SharedReader:
    """A cached reader that closes once it is evicted and no thread uses it."""

    def __init__(self, reader: FrameReader) -> None:
        self.reader = reader
        self.lock = threading.Lock()
        weakref.finalize(self, reader.close)


def _open_shared_reader(factory: ReaderFactory, path: Path, options: ReadOptions) -> _SharedReader:
    status = path.stat()
    # A changed file is opened again, and a forked process must not share its parent's file position.
    fingerprint = (status.st_ino, status.st_size, status.st_mtime_ns, os.getpid())
    with _CACHE_LOCK:
        return _get_shared_reader(factory, path.absolute(), options, fingerprint)


@lru_cache(maxsize=_MAX_OPEN_READERS)
def _get_shared_reader(
    factory: ReaderFactory, path: Path, options: ReadOptions, _key: object
) -> _SharedReader:
    return _SharedReader(factory(path, options))


def _count_animation_frames(path: Path, options: ReadOptions) -> int:
    with closing(AnimationReader(path, options)) as reader:
        return reader.frame_count


def read_header(path: Path) -> bytes:
    """Return a file's first bytes, or raise an error if it is empty or not a regular file."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError("it is not a file. Give the path of one image.")
    with path.open("rb", buffering=0) as file:
        header = file.read(_HEADER_SIZE)
    if not header:
        raise InputError("the file is empty. Copy it again from its source.")
    return header


def _select_reader(path: Path, header: bytes) -> ReaderFactory | None:
    suffix = path.suffix.lower()
    # Old DICOM files have no signature: they start with a tag of group 2 or 8.
    if header[128:132] == b"DICM" or (suffix in DICOM_SUFFIXES and header[:2] in (b"\2\0", b"\x08\0")):
        return DicomReader
    if header.startswith(_TIFF_SIGNATURES):
        return TiffReader
    return VideoReader if suffix in VIDEO_SUFFIXES else None


def validate_index(index: int | None, frame_count: int) -> int:
    """Return `index`, or raise an error if it is None or out of range."""
    if index is None or not 0 <= index < frame_count:
        raise InputError(
            f"it has {frame_count} {'pages or frames' if frame_count > 1 else 'page'}. "
            f"Choose one from 0 to {frame_count - 1} with {format_option_name('page')}."
        )
    return index

"""Read the benchmarks' index files, which are pickles, without letting them run code."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError


def load_pickle(path: Path) -> Any:
    """Load a pickle of containers, strings, numbers and numeric arrays, and reject any other type."""
    with path.open("rb") as file:
        try:
            return _RestrictedUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise InputError(f"Cannot use {path}: {error}. Download the published file again.") from error


def _create_numeric_dtype(name: str, *_: object) -> np.dtype[Any]:
    dtype = np.dtype(name, copy=True)
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"it contains an array of the non-numeric dtype {dtype}")
    return dtype


_ALLOWED_GLOBALS = {
    **{("builtins", builtin.__name__): builtin for builtin in (dict, list, set, frozenset, int)},
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # Bytes, in protocol 2.
    # NumPy's own constructors can make arrays of pointers, so these replace them.
    ("numpy", "dtype"): _create_numeric_dtype,
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy._core.multiarray", "scalar"): lambda dtype, data: np.frombuffer(data, dtype).item(),
    ("numpy._core.numeric", "_frombuffer"): lambda data, dtype, shape, order: np.frombuffer(
        data, dtype
    ).reshape(shape, order=order),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins"), name
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it references {module}.{name}, which is not allowed")
        return _ALLOWED_GLOBALS[key]

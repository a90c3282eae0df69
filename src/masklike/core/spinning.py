"""Limit how long the idle threads of numerical libraries busy-wait."""

import os
import sys

# By default an idle OpenMP or OpenBLAS thread spins for up to 200 ms. Beside another busy process it then
# occupies the core that its own team is waiting for. These limits still span consecutive operations.
SPIN_LIMITS = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "1", "OPENBLAS_THREAD_TIMEOUT": "17"}


def limit_thread_spinning() -> None:
    """Set those `SPIN_LIMITS` that the user has not. The libraries read them only when they are loaded."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.update({name: value for name, value in SPIN_LIMITS.items() if name not in os.environ})

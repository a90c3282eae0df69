"""The number of CPU threads that the networks may use."""

import os

import joblib


def get_thread_limit() -> int:
    """Return the minimum of `OMP_NUM_THREADS`, the CPU affinity and the cgroup CPU quota."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # It may list nested levels.
    available = joblib.cpu_count()
    return min(int(requested), available) if requested.isdecimal() and int(requested) else available

"""The CPU runtime obeys the limits that schedulers and containers set."""

import os
import subprocess
import sys

import pytest

from masklike.models.threads import get_thread_limit

PRINT_THREAD_COUNTS = """
import os
os.environ.pop("OMP_NUM_THREADS", None)
{restriction}
from masklike.models.runtime import select_runtime
core = select_runtime("cpu", "openvino")._compiler._core
import openvino, openvino.opset13 as ops, torch
x = ops.parameter([64, 64])
compiled = core.compile_model(openvino.Model(ops.matmul(x, x, False, False), [x]), "CPU")
print(compiled.get_property("INFERENCE_NUM_THREADS"), torch.get_num_threads())
"""
RESTRICTIONS = {
    "OMP_NUM_THREADS": "os.environ['OMP_NUM_THREADS'] = '1'",
    "affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "quota": "import joblib.externals.loky.backend.context as c; c._cpu_count_cgroup = lambda _: 1",
}


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize("name", RESTRICTIONS)
def test_runtime_uses_one_thread_when_restricted_to_one(name):
    pytest.importorskip("masklike.models.runtime.openvino")
    script = PRINT_THREAD_COUNTS.format(restriction=RESTRICTIONS[name])
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "1"]


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), ("2,4", 2), (" 5 ", 5), ("99", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_omp_num_threads_is_parsed_as_openmp_defines_it(monkeypatch, value, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_limit() == expected

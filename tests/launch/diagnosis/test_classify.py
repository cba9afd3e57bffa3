import subprocess
import sys
from typing import get_args

import pytest

from outlast.launch.diagnosis import advice_for, classify
from outlast.run.journal.causes import Cause

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1"


@pytest.mark.parametrize(
    ("text", "cause", "collateral", "hardware"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "gpu_oom", False, False),
        ("RuntimeError: CUDA error: uncorrectable ECC error", "gpu_hardware", False, True),
        ("RuntimeError: CUDA error: unspecified launch failure", "crash", False, False),
        ("RuntimeError: No CUDA GPUs are available", "crash", False, False),
        ("NCCL WARN NET/IB : mlx5_4:1 Got async event : port error", "interconnect", False, True),
        ("NET/IB : Got completion from peer n2<1> with status=12", "interconnect", True, False),
        (CLOSED, "crash", True, False),
        (CLOSED + "\nAttributeError: in the clean-up", "crash", True, False),
        ("[rank1]: KeyError: 1\n[rank1]: " + CLOSED, "user_error", False, False),
        ("RuntimeError: [buffer.cc:78] Timed out waiting 900ms for recv", "hang", True, False),
        ("Fatal Python error: Segmentation fault", "crash", False, False),
        ("step 1 loss 3.0\nKeyError: 1\nstep 2 loss 2.9\nMemoryError", "host_oom", False, False),
    ],
)
def test_a_ranks_final_output(text, cause, collateral, hardware):
    reading = classify(text)
    assert (reading.cause, reading.collateral, reading.hardware) == (cause, collateral, hardware)
    assert reading.evidence in text


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("1 / 0", "user_error"),
        ("assert False", "user_error"),
        ("class Oops(Exception): ...\nraise Oops('x')", "user_error"),
        ("import no_such_module", "user_error"),
        ("def f(:", "user_error"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "storage"),
        ("bytearray(1 << 60)", "host_oom"),
    ],
)
def test_real_tracebacks(program, cause):
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    reading = classify(errors)
    assert (reading.cause, reading.evidence) == (cause, errors.splitlines()[-1])


@pytest.mark.parametrize("text", ["", "step 3 loss 2.5", "x.py:3: UserWarning: no Error: here"])
def test_no_error_is_no_reading(text):
    assert classify(text) is None


def test_every_cause_has_its_own_advice():
    assert len({advice_for(cause) for cause in get_args(Cause)}) == len(get_args(Cause))

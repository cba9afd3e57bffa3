"""Trains the toy under torch's stream sanitizer, with a snapshot beside each step.

`--without-wait` takes away the update's wait for the snapshot. Other arguments are overrides.
"""

# ruff: noqa: E402

import os
import sys
import threading

from outlast.train.entry import standalone
from outlast.train.entry.imports import import_training

import_training("cuda")

import torch.distributed as dist
from torch.cuda import _sanitizer

from outlast.train.callbacks.fault_injection import FaultInjector
from outlast.train.checkpoint.saving import Saver
from outlast.train.checkpoint.staging import Stager
from outlast.train.trainer import Trainer

may_finish = threading.Event()
copy, stage, wait, update = Stager._copy, Stager.stage, Stager.wait, Trainer.update
halfway = threading.Event()


def sanitized_copy(*arguments):
    with _sanitizer.cuda_sanitizer.dispatch:  # a dispatch mode is its thread's own
        copy(*arguments)


def stage_slowly(*arguments):
    """The copy is half launched when the next step begins, and stays so until it is waited for."""
    may_finish.clear()
    halfway.clear()
    stage(*arguments)
    halfway.wait()
    print("snapshot begun", flush=True)


def pause_halfway(*_):
    halfway.set()
    may_finish.wait()


def finish_and_wait(stager):
    may_finish.set()
    wait(stager)


def update_and_finish(*arguments):
    try:
        return update(*arguments)
    finally:
        may_finish.set()


Stager._copy, Stager.stage, Stager.wait = sanitized_copy, stage_slowly, finish_and_wait
FaultInjector.during_snapshot, Trainer.update = pause_halfway, update_and_finish
if "--without-wait" in sys.argv:
    sys.argv.remove("--without-wait")
    Saver.wait_for_copy = lambda _: None
os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
dist.rendezvous = lambda _: iter([(dist.HashStore(), 0, 1)])  # torchrun's listens everywhere
_sanitizer.enable_cuda_sanitizer()
sys.exit(standalone.main(["toy", *sys.argv[1:]]))

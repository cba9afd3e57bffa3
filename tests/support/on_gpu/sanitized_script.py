"""Runs scripts/stateful.py under torch's stream sanitizer, with each copy held half launched.

With `--without-wait` first, the optimizers do not wait for the copy.
"""

import sys
import threading

import stateful
import torch
from torch.cuda import _sanitizer

from outlast.train.checkpoint.staging import Stager
from outlast.train.script.keeper import ScriptKeeper

halfway, may_finish = threading.Event(), threading.Event()
copy, stage, wait = Stager._copy, Stager.stage, Stager.wait


def sanitized_copy(stager, *arguments):
    stager._halfway = lambda _: (halfway.set(), may_finish.wait())
    with _sanitizer.cuda_sanitizer.dispatch:  # a dispatch mode is its thread's own
        copy(stager, *arguments)


def stage_slowly(*arguments):
    may_finish.clear()
    halfway.clear()
    stage(*arguments)
    halfway.wait()
    print("snapshot begun")


def finish_and_wait(stager):
    may_finish.set()
    wait(stager)


Stager._copy, Stager.stage, Stager.wait = sanitized_copy, stage_slowly, finish_and_wait
torch._lazy_clone = torch.detach  # the sanitizer would make it a real one, which hides any race
if sys.argv[1] == "--without-wait":
    del sys.argv[1]
    ScriptKeeper._before_update = lambda _: None
_sanitizer.enable_cuda_sanitizer()
stateful.main(*sys.argv[1:])

"""A callback that stands in for two faults of a device which `corrupt` cannot rehearse."""

import os
import time
from pathlib import Path

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer

from outlast.run.directory import RunDirectory
from outlast.run.journal.reading import read_state
from outlast.train import known_answer
from outlast.train.api import Callback


class FaultyNode(Callback):
    """From `step` on, in every later attempt too, `node` gets its even layers' gradients wrong.

    The fixed work of a check is one odd layer, so only the real work shows it, and two replicas
    tie. With `matmul`, the node also gets the known answer wrong.
    """

    def __init__(self, run, node, step, matmul=False):
        self._run, self._node, self._step, self._matmul = Path(run), node, step, matmul
        self._broken = self._run.with_name(f"{self._run.name}-{node}-is-broken")

    def setup(self, model):
        while (node := self._own_node()) is None:
            time.sleep(0.05)
        self._is_mine = node == self._node
        if self._is_mine:
            torch.nn.modules.module.register_module_forward_hook(self._spoil)
        if self._is_mine and self._matmul:
            known_answer.is_the_answer = lambda product: not self._broken.exists()

    def before_step(self, step):
        if self._is_mine and step.number == self._step:
            self._broken.touch()

    def _own_node(self):
        pids = read_state(RunDirectory(self._run).journal).pids
        return next((node for node in pids if os.getpid() in pids[node]), None)

    def _spoil(self, module, inputs, outputs):
        is_even = isinstance(module, TransformerLayer) and module.layer_number % 2 == 0
        if is_even and outputs[0].requires_grad and self._broken.exists():
            outputs[0].register_hook(lambda gradient: gradient * 1.01)

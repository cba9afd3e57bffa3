"""Changes Adam's settings between two steps, and says what Transformer Engine's kernel is given."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from settings_on_engine import built

from outlast.run.schedule.values import with_values
from outlast.run.settings import load_settings

settings = load_settings("toy", ["train={precision: bf16, kernels: transformer_engine}"])
changes = {"optimizer.beta1": 0.8, "optimizer.beta2": 0.99, "optimizer.eps": 1e-5}
given = []
with built(settings, 1, 0) as (trainer, state, batch, _):
    state.resume(0)
    adam = trainer.optimizer.chained_optimizers[0].optimizer
    for values in ({}, changes):
        with mock.patch.object(adam, "multi_tensor_adam", wraps=adam.multi_tensor_adam) as kernel:
            trainer.apply_settings(with_values(settings, values))
            trainer.compute_gradients(batch)
            trainer.update(1e-3)
        given.append(sorted({call.args[4:8] for call in kernel.call_args_list}))
Path(sys.argv[1]).write_text(json.dumps(given))
os._exit(0)  # unloading torch takes seconds

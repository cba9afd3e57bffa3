"""The check's passes with Transformer Engine, on the emulated GPU, which computes no values."""

import json

import pytest

from outlast.run.settings import load_settings
from support.emulator import PROGRAMS, run_emulated

WIDE = [
    "model={layers: 4, hidden: 2048, ffn: 8192, heads: 16, kv_heads: 4, vocab: 32000}",
    "train={seq_len: 4096, global_batch: 4, micro_batch: 1}",
    "train={precision: bf16, kernels: transformer_engine}",
]
SPLIT = "parallel.tensor=4 parallel.pipeline=2 parallel.virtual_stages=2 cluster.ranks_per_node=16"
CASES = [
    (SPLIT, 0),
    (f"{SPLIT} train.precision=fp8 parallel.gather_fp8=true", 12),
    ("train.precision=fp8 parallel.gather_fp8=false cluster.nodes=2 model.family=qwen3", 0),
    ("parallel.context=2 cluster.ranks_per_node=4 train.mask_documents=true train.seq_len=256", 0),
    ("train.recompute=full train.gradient_precision=bf16 model.tied_embeddings=true", 0),
    ("train.kernels=torch train.recompute=selective parallel.tensor=2 cluster.nodes=4", 0),
]


@pytest.mark.slow
def test_it_sends_nothing_and_needs_no_more_memory_than_a_step(tmp_path, engine):
    cases = [(load_settings("toy", [*WIDE, *case.split()]), rank) for case, rank in CASES]
    jobs = [("replay", each.model_dump(mode="json"), each.ranks, rank) for each, rank in cases]
    asked, answers = tmp_path / "asked.json", tmp_path / "answers.json"
    asked.write_text(json.dumps(jobs))
    program = PROGRAMS / "settings_on_engine.py"
    run_emulated("--transformer-engine", "python", program, asked, answers)
    for case, found in zip(CASES, json.loads(answers.read_text()), strict=True):
        assert found["calls"] > 100 and found["sent"] == [], case
        assert max(found["peaks"].values()) < found["peaks"]["step"] + 16e6, case
        assert found["leaked"] < 1e6, case

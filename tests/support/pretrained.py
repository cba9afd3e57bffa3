"""Small folders in Hugging Face's form, and runs that have a checkpoint without having trained."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from outlast.run.checkpoint.snapshot import Block, Counters, Header, Snapshot, seal
from outlast.run.data import load_tokenizer
from outlast.run.data.tokenizer_json import bytes_tokenizer
from outlast.run.directory import RunDirectory
from outlast.run.model.weights import Region, weight_shapes
from outlast.run.pretrained.hf_config import read_shape
from outlast.run.pretrained.tensors import stored_shapes
from outlast.train.prepare.job import PrepareJob
from support.scripted_run import ScriptedRun
from support.shards import write_jsonl

END, BEGIN, END_OF_TURN, PAD, INDENT = range(256, 261)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "vocab_size": 264,
    "max_position_embeddings": 8192,
    "bos_token_id": BEGIN,
    "eos_token_id": END,
}
# The form that Llama 3's has.
ADDS_BOS = {
    "type": "Sequence",
    "processors": [
        {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False, "use_regex": True},
        {
            "type": "TemplateProcessing",
            "single": [
                {"SpecialToken": {"id": "<s>", "type_id": 0}},
                {"Sequence": {"id": "A", "type_id": 0}},
            ],
            "pair": [
                {"Sequence": {"id": "A", "type_id": 0}},
                {"Sequence": {"id": "B", "type_id": 1}},
            ],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}},
        },
    ],
}


def read(path):
    return json.loads(Path(path).read_bytes())


def write(path, content):
    Path(path).write_text(json.dumps(content))


def write_tokenizer(folder, adds_bos=True, **config):
    """A byte is its own id. Of the added tokens, only INDENT is not special."""
    content = bytes_tokenizer() | {"post_processor": ADDS_BOS if adds_bos else None}
    (end,) = content["added_tokens"]
    added = {BEGIN: "<s>", END_OF_TURN: "<|eot|>", PAD: "<pad>", INDENT: "\t\t"}
    content["added_tokens"] += [
        end | {"id": number, "content": text, "special": number != INDENT}
        for number, text in added.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "tokenizer.json", content)
    names = {"bos_token": "<s>", "eos_token": end["content"]}
    write(folder / "tokenizer_config.json", names | config)
    return folder


def write_source(folder, **config):
    write(write_tokenizer(folder) / "config.json", CONFIG | config)
    return write_weights(folder)


def write_weights(folder):
    shapes = stored_shapes(read_shape(folder / "config.json"))
    tensors = {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def prepare(prefix, texts, tokenizer, end=None, **rules):
    source = write_jsonl(prefix.with_suffix(".jsonl"), texts)
    PrepareJob([source], str(prefix), load_tokenizer(str(tokenizer), end, **rules)).run()
    return str(prefix)


def prepare_as_released(prefix, texts, tokenizer):
    """As version 0.1.0 did, whose note names no rules."""
    prepare(prefix, texts, tokenizer, bos=False, parse_special_tokens=True)
    note = read(f"{prefix}.meta.json")
    del note["made"], note["tokenizer"]["begin_of_text"], note["tokenizer"]["parses_special_tokens"]
    write(f"{prefix}.meta.json", note)
    return str(prefix)


def commit_checkpoint(run, model, step):
    leave_checkpoint(run, model, step)
    run.checkpoints.commit(1, step)


def leave_checkpoint(run, model, step):
    """Every weight equals the step."""
    blocks, offset = [], 0
    for name, shape in weight_shapes(model).items():
        blocks.append(Block(Region(name, 0, 0, *shape), offset, False))
        offset += blocks[-1].region.size
    header = Header.build(0, 1, blocks, {})
    content = np.zeros(header.size, np.uint8)
    Snapshot(content, header).label(Counters(1, step, step))
    Snapshot(content).part("master")[:] = step
    seal(content)
    run.checkpoints.write_shard(1, step, 0, content)


def stopped_at_step_1(settings):
    """Opens the run as a supervisor does."""
    run, scripted = RunDirectory.of(settings), ScriptedRun(settings).launch()
    commit_checkpoint(run, settings.model, 1)
    scripted.train(1).save().end("stopped")
    return run

"""Answers JSON requests with transformers, whose tokenizers version needs a process of its own."""

import json
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def create(folder, config, dtype, shard_size):
    """Large weights and uneven norms, so that any mix-up moves the logits."""
    torch.manual_seed(0)
    config = {"model_type": "llama", "initializer_range": 0.2} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)


def load(source):
    model, problems = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model


def logits(source, tokens, output):
    np.save(output, load(source)(torch.tensor([tokens])).logits[0].numpy())


def train(source, tokens, rates, options, output):
    """AdamW on one sample, with no decay of vectors. Gives each step's loss and gradient norm."""
    model, tokens, steps = load(source), torch.tensor([tokens]), []
    decay, clip = options.pop("weight_decay"), options.pop("clip")
    groups = [{"params": [p], "weight_decay": decay * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, **options)
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()])
        optimizer.step()
    model.save_pretrained(output)
    return steps


def tokenize(source, text, trust_remote_code=None):
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    tokens = tokenizer(text).input_ids
    return {"tokens": tokens, "text": tokenizer.decode(tokens), "end": tokenizer.eos_token_id}


def loss(source, text):
    """On the text as a whole document, tokenised with no flag."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    return load(source)(tokens, labels=tokens).loss.item()


def generate(source, prompt, count):
    tokenizer = AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = load(source).generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)

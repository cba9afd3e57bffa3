"""A Llama in plain torch, from its definition, that shares no code with the trainer's."""

import torch
from torch.nn.functional import silu


def logits_of(weights, model, tokens, end_of_text=None):
    """One sequence. With `end_of_text`, each document is computed by itself."""
    if end_of_text is not None:
        ends = (tokens[:-1] == end_of_text).nonzero().flatten() + 1
        return torch.cat([logits_of(weights, model, part) for part in tokens.tensor_split(ends)])

    def norm(hidden, weight):
        return hidden * weight / (hidden.square().mean(-1, keepdim=True) + model.norm_eps).sqrt()

    def heads(values):
        values = values.unflatten(-1, (-1, model.head_size)).transpose(0, 1)
        return values.repeat_interleave(model.heads // len(values), 0)

    def rotated(values):
        edited = torch.complex(*values.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([edited.real, edited.imag], -1)

    speeds = model.rope_theta ** -(torch.arange(0, model.head_size, 2) / model.head_size)
    angles = torch.outer(torch.arange(len(tokens)), speeds)
    future = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    embedding = weights["model.embed_tokens.weight"]
    hidden = embedding[tokens]
    for layer in range(model.layers):
        own = {name.split(".")[-2]: w for name, w in weights.items() if f".{layer}." in name}
        inputs = norm(hidden, own["input_layernorm"])
        query, key, value = (heads(inputs @ own[f"{kind}_proj"].T) for kind in "qkv")
        scores = rotated(query) @ rotated(key).mT / model.head_size**0.5 + future
        hidden = hidden + (scores.softmax(-1) @ value).transpose(0, 1).flatten(1) @ own["o_proj"].T
        inputs = norm(hidden, own["post_attention_layernorm"])
        gated = silu(inputs @ own["gate_proj"].T) * (inputs @ own["up_proj"].T)
        hidden = hidden + gated @ own["down_proj"].T
    return norm(hidden, weights["model.norm.weight"]) @ weights.get("lm_head.weight", embedding).T

"""An export's config.json and generation_config.json: the source's, with what training changed."""

from typing import Any

from ...run.data.tokenizer_json import token_text
from ...run.pretrained.llama_config import CONFIG, GENERATION_CONFIG, llama_config, stop_tokens
from ...run.settings import Settings
from .special_tokens import SpecialTokens

Json = dict[str, Any]


def model_config(settings: Settings, special: SpecialTokens, tokenizer_config: Json) -> Json:
    source = special.source.read(CONFIG)
    config = llama_config(settings.model, settings.train.seq_len, source)
    return _with_token_ids(config, special, tokenizer_config)


def generation_config(special: SpecialTokens, tokenizer_config: Json) -> Json | None:
    """None if the source has none. transformers then makes one from config.json."""
    if GENERATION_CONFIG not in special.source.files:
        return None
    return _with_token_ids(special.source.read(GENERATION_CONFIG), special, tokenizer_config)


def _with_token_ids(config: Json, special: SpecialTokens, tokenizer_config: Json) -> Json:
    if special.follows_source:
        own = stop_tokens(config)
        learned = [token for token in special.stops if token not in special.source.stop_tokens]
        stops = list(dict.fromkeys([*own, *learned])) if own else special.stops
        if stops == own:
            return config
    else:  # any ids of the source's would mean other tokens now
        ids = {
            f"{name}_id": special.tokenizer.ids.get(token_text(tokenizer_config.get(name)) or "")
            for name in ("bos_token", "pad_token")
        }
        config = {key: value for key, value in config.items() if not _holds_ids(key)} | ids
        stops = special.stops
    return config | {"eos_token_id": stops[0] if len(stops) == 1 else stops}


def _holds_ids(key: str) -> bool:
    return key.endswith(("_token_id", "_ids", "suppress_tokens", "sequence_bias"))

"""Keeps credentials out of the error messages that are passed on."""

import os
import re

_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")


def without_secrets(text: str) -> str:
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "***")
    return _PASSWORD_IN_URL.sub("***", text)

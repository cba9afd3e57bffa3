"""Typed settings: defaults, then one YAML file, then dotted overrides."""

from .loading import load_settings
from .schema import Settings
from .stored import store_settings

__all__ = ["Settings", "load_settings", "store_settings"]

"""Typed settings: defaults, then one YAML file, then dotted overrides."""

from .loading import load_settings
from .schema import Settings
from .stored import dump_settings, store_settings

__all__ = ["Settings", "dump_settings", "load_settings", "store_settings"]

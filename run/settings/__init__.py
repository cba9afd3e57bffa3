"""Typed settings: defaults, then one YAML file, then dotted overrides."""

from .loading import dump_settings, load_settings
from .schema import Settings

__all__ = ["Settings", "dump_settings", "load_settings"]

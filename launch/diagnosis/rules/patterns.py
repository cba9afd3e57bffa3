"""Pieces of patterns that many rules share."""

HOST = r"[A-Za-z0-9][\w.-]*"
HOSTS = r"[A-Za-z0-9][\w.,\[\]-]*"
N = r"\d\d?\d?\d?\d?\d?\d?\d?\d?\d?"  # bounded, so that any match is a sane integer

_CONTAINER = r"(?:[\w.-]+ +\| |\[pod/\S+\] )?(?:\d+-\d+-\d+T\S+ (?:std\w+ [FP] )?)?"
_LAUNCHER = r"\s*(?:[\w.-]*\d: +)?(?:\(\S+ pid=[^)]*\) )?(?:\[[^\]]*\](?:<std\w+>)?:? ?)*"
# The start of what a program wrote, after what its container and its launchers put before it.
START = rf"^{_CONTAINER}{_LAUNCHER}[ |]*"

"""How the site has set Slurm up, as far as that changes what a run must ask for."""

import platform
import re
from dataclasses import dataclass

from ...run.errors import UserError
from ...run.settings import Settings
from .commands import SlurmRefused, call
from .queue import node_lines

_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? += (?!\(null\)$)(.+)$", re.MULTILINE)


@dataclass(frozen=True)
class SiteConfig:
    has_blocks: bool
    """With block topology, Slurm gives a range of nodes only its least."""
    has_quotas: bool
    """A quota within a range of nodes keeps the job waiting, though fewer would fit."""
    has_epilog: bool
    """An epilog can hold sound nodes for minutes after their job has ended."""
    has_slingshot: bool
    """There each step has a network of its own, which a later step cannot join."""
    fewest_nodes: int
    """Of any job in the partition. Slurm takes a smaller one, and never runs it."""

    @classmethod
    def ask(cls, partition: str | None = None) -> "SiteConfig":
        config = dict(_SETTING.findall(_show("config")))
        own = _describe_partition(partition)
        # From 25.05, a partition may have a topology other than the cluster's.
        named = [own["Topology"]] if own.get("Topology", "(null)") != "(null)" else []
        return cls(
            has_blocks="BlockName=" in _show("topology", *named),
            has_quotas="limits" in config.get("AccountingStorageEnforce", ""),
            has_epilog=bool(config.keys() & {"Epilog", "EpilogSlurmctld"}),
            has_slingshot="slingshot" in config.get("SwitchType", ""),
            fewest_nodes=max(int(own.get("MinNodes", 1)), 1),
        )


def with_architecture(settings: Settings) -> Settings:
    """Fills in the nodes' processor, and refuses if this machine's Python cannot run there."""
    slurm, own = settings.slurm, platform.machine()
    found = {slurm.architecture} if slurm.architecture else _architectures(slurm.chosen_partition)
    if len(found) != 1 or own in found:
        return settings
    (other,) = found
    if slurm.python is None:
        raise UserError(
            f"the nodes are {other} and this machine is {own}, so jobs cannot use its Python. "
            "Install Outlast on a node, and set slurm.python to that installation's Python."
        )
    slurm = slurm.model_copy(update={"architecture": other})
    return settings.model_copy(update={"slurm": slurm})


def _architectures(partition: str | None) -> set[str]:
    """Empty if the site hides its nodes, or none of them has booted."""
    rows = node_lines("P") or []
    names = partition.split(",") if partition else None
    nodes = {
        node for node, name in rows if (name.rstrip("*") in names if names else name.endswith("*"))
    }
    described = re.findall(r"^NodeName=(\S+) Arch=(\w+)", _show("nodes"), re.MULTILINE)
    return {architecture for node, architecture in described if node in nodes}


def _describe_partition(names: str | None) -> dict[str, str]:
    """The first that is named, or else the default."""
    key, value = ("PartitionName", names.partition(",")[0]) if names else ("Default", "YES")
    described = _show("partitions").split("\n\n")
    partitions = (dict(re.findall(r"(\w+)=(\S+)", each)) for each in described)
    return next((each for each in partitions if each.get(key) == value), {})


def _show(*what: str) -> str:
    """Empty for what the site hides or does not have."""
    try:
        return call("scontrol", "show", *what)
    except SlurmRefused:
        return ""

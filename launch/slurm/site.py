"""What is known of the cluster: how Slurm is set up, its nodes, and their history."""

import platform
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...run.errors import UserError
from ...run.settings import Settings
from .. import history
from ..scheduler import Exclusions
from ..topology.hostlist import compress
from .commands import SlurmRefused, call

_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? += (?!\(null\)$)(.+)$", re.MULTILINE)


@dataclass(frozen=True)
class SiteConfig:
    """How the site has set Slurm up, as far as that changes what a run must ask for."""

    has_blocks: bool
    """With block topology, Slurm gives a range of nodes only its least."""
    has_quotas: bool
    """A quota within a range of nodes keeps the job waiting, though fewer would fit."""
    has_epilog: bool
    """An epilog can hold sound nodes for minutes after their job has ended."""
    has_slingshot: bool
    """There each step has a network of its own, which a later step cannot join."""
    fewest_nodes: int
    """The partition's minimum job size. Slurm takes a smaller one, and never runs it."""
    has_imex: bool = False
    """There each job has an IMEX channel of its own, through which NVLink joins its nodes."""

    @classmethod
    def ask(cls, partition: str | None = None) -> "SiteConfig":
        """Asks Slurm about this partition, or else about the default one."""
        config = dict(_SETTING.findall(_show("config")))
        own = _describe_partition(partition)
        # From 25.05, a partition may have a topology other than the cluster's.
        named = [own["Topology"]] if own.get("Topology", "(null)") != "(null)" else []
        return cls(
            has_blocks="BlockName=" in _show("topology", *named),
            has_quotas="limits" in config.get("AccountingStorageEnforce", ""),
            has_epilog=bool(config.keys() & {"Epilog", "EpilogSlurmctld"}),
            has_slingshot="slingshot" in config.get("SwitchType", ""),
            has_imex="imex" in config.get("SwitchType", ""),
            fewest_nodes=max(int(own.get("MinNodes", 1)), 1),
        )


def with_architecture(settings: Settings) -> Settings:
    """Fills in the nodes' processor, and refuses if this machine's Python cannot run there."""
    slurm = settings.slurm
    own = platform.machine()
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


def node_lines(column: str, *filters: str, partitions: str = "") -> list[tuple[str, str]] | None:
    """Lists each node with one of sinfo's columns, once for each partition that it is in.

    Gives None where the site hides its nodes or partitions, as PrivateData can.
    """
    where = f"--partition={partitions}" if partitions else "--all"
    try:
        lines = call("sinfo", "--noheader", "--Node", where, f"--format=%N %{column}", *filters)
    except SlurmRefused as error:
        if "permission denied" in str(error).lower():
            return None
        raise
    return [line.partition(" ")[::2] for line in lines.splitlines()]


def drained(nodes: Iterable[str]) -> dict[str, str]:
    """Gives those of these nodes that the site is draining, each with its reason."""
    return dict(node_lines("E", "--states=drain,fail", f"--nodes={compress(nodes)}") or ())


def history_folder(settings: Settings) -> Path:
    """Gives the folder in which the nodes' history outlives runs."""
    return Path(settings.cluster.history or history.default_history_folder())


def excluded_by_history(settings: Settings) -> Exclusions:
    """Reads which nodes a job submitted now should leave out."""
    folder = history_folder(settings)
    try:
        return Exclusions.of(history.read_records(folder)[0], time.time())
    except OSError as error:
        raise UserError(f"node history cannot be read from {folder}: {error.strerror}") from None


def boot_times() -> dict[str, float]:
    """Gives the Unix time at which each node last booted. Empty where the site hides its nodes."""
    try:
        described = call("scontrol", "--oneliner", "show", "nodes")
    except SlurmRefused:
        return {}
    found = re.findall(r"^NodeName=(\S+) .*?\bBootTime=(\d+) ", described, re.MULTILINE)
    return {node: float(seconds) for node, seconds in found}


def _architectures(partition: str | None) -> set[str]:
    """Gives the processors in a partition. Empty if the site hides its nodes, or none booted."""
    rows = node_lines("P") or []
    if partition:
        nodes = {node for node, name in rows if name.rstrip("*") in partition.split(",")}
    else:  # sinfo marks the default partition with a star
        nodes = {node for node, name in rows if name.endswith("*")}
    described = re.findall(r"^NodeName=(\S+) Arch=(\w+)", _show("nodes"), re.MULTILINE)
    return {architecture for node, architecture in described if node in nodes}


def _describe_partition(names: str | None) -> dict[str, str]:
    """Gives the fields of the first partition that is named, or else of the default one."""
    key, value = ("PartitionName", names.partition(",")[0]) if names else ("Default", "YES")
    described = _show("partitions").split("\n\n")
    partitions = (dict(re.findall(r"(\w+)=(\S+)", each)) for each in described)
    return next((each for each in partitions if each.get(key) == value), {})


def _show(*what: str) -> str:
    """Gives the output of `scontrol show`, or nothing for what the site hides or does not have."""
    try:
        return call("scontrol", "show", *what)
    except SlurmRefused:
        return ""

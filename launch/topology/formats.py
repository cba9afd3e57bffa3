"""Reads Slurm's topology from `scontrol show topology`, topology.conf or topology.yaml."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from ...run.errors import UserError
from ...run.settings.yaml_text import parse_yaml
from ...run.system.small_files import read_text
from .hostlist import MOST_NAMES, HostlistError, expand

NetworkKind = Literal["tree", "block", "flat"]

# By the first key of a line: the kind of network, and the keys that may follow.
_LINES: dict[str, tuple[NetworkKind, set[str]]] = {
    "switchname": ("tree", {"nodes", "switches", "linkspeed", "level"}),
    "blockname": ("block", {"nodes", "blockindex", "blocksize", "blocksizes"}),
}
_SUMMARIES = ("aggregatedblock", "blocksizes")
_PAIR = re.compile(r'\s*(\w+)\s*=\s*(?:"([^"]*)"|(?!\w+=)([^\s"]*))(?=\s|$)')
_YAML_START = re.compile(r"[-\[%]|\w+\s*:")


@dataclass(frozen=True)
class Topology:
    """Which hosts share a leaf switch or a block. Higher switches are not kept."""

    kind: NetworkKind
    """A block is an NVLink domain. `flat` has no groups."""
    groups: Mapping[str, Sequence[str]]
    """The hosts of each leaf switch or block."""
    source: str
    """Where it was read from, for messages."""

    def group_names(self) -> dict[str, str]:
        """Gives each host's group. A host on several leaf switches counts on the first."""
        return {host: name for name, hosts in reversed([*self.groups.items()]) for host in hosts}


def read_topology(path: Path) -> Topology:
    return parse_topology(read_text(path), str(path))


def parse_topology(text: str, source: str) -> Topology:
    """Parses any of the formats, which it tells from the text. `source` names it in errors."""
    lines = list(_statements(text))
    if not lines:
        raise UserError(f"{source} describes no switch or block")
    if _YAML_START.match(lines[0][1]):
        return _from_yaml(text, source)
    return _from_lines(lines, source)


def from_addresses(addresses: Mapping[str, str | None], pattern: str) -> Topology:
    """Builds a topology from each node's SLURM_TOPOLOGY_ADDR, such as spine.leaf0.n1.

    `pattern` is SLURM_TOPOLOGY_ADDR_PATTERN, which says whether the groups are blocks.
    """
    groups: dict[str, list[str]] = {}
    for node, address in addresses.items():
        # A node's own name may hold dots.
        above = re.sub(rf"(^|\.)({re.escape(node)}|[^.]*)$", "", address or "", count=1)
        if leaf := above.rpartition(".")[2]:
            groups.setdefault(leaf, []).append(node)
    kind: NetworkKind = "block" if "block" in pattern else "tree"
    return Topology(kind if groups else "flat", groups, "SLURM_TOPOLOGY_ADDR")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, without comments, and joins those that end in a backslash."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        parts.append(line.partition("#")[0].rstrip())
        if not parts[-1].endswith("\\"):
            if statement := "".join(part.removesuffix("\\") for part in parts).strip():
                yield number - len(parts) + 1, statement
            parts = []


def _from_lines(lines: Iterable[tuple[int, str]], source: str) -> Topology:
    """Parses topology.conf, or what scontrol prints."""
    kinds: set[NetworkKind] = set()
    leaves = []
    for number, line in lines:
        where = f"{source}, line {number}"
        pairs = _pairs(line, where)
        first = next(iter(pairs))
        if first in _SUMMARIES:
            continue
        if first not in _LINES:
            raise UserError(f"{where}: only trees (SwitchName=) and blocks (BlockName=) are read")
        kind, keys = _LINES[first]
        # A later scontrol may print more. With none of the known keys, it is a typing mistake.
        if (unknown := pairs.keys() - keys - {first}) and not pairs.keys() & {"nodes", "switches"}:
            raise UserError(f"{where}: {min(unknown)[:40]}= is unknown. Try Nodes=.")
        kinds.add(kind)
        # scontrol also lists, for an upper switch, every node below it.
        if not pairs.get("switches") and pairs.get("level", "0") == "0":
            leaves.append((where, pairs[first], pairs.get("nodes", "")))
    if len(kinds) > 1:
        raise UserError(f"{source} mixes switches and blocks. Keep one kind.")
    return _gather(kinds.pop() if kinds else "flat", leaves, source)


def _pairs(line: str, where: str) -> dict[str, str]:
    """Parses a line's Key=value pairs, and puts the keys in lower case."""
    pairs: dict[str, str] = {}
    at = 0
    while at < len(line):
        if not (match := _PAIR.match(line, at)):
            raise UserError(
                f"{where}: expected Key=value, as in SwitchName=s1 Nodes=gpu[1-4], "
                f"and found {line[at:].strip()[:40]!r}"
            )
        if (key := match[1].lower()) in pairs:
            raise UserError(f"{where}: {key[:40]}= is given twice")
        value = match[2] or match[3] or ""
        pairs[key] = "" if value == "(null)" else value
        at = match.end()
    return pairs


class _Switch(msgspec.Struct, forbid_unknown_fields=True):
    switch: str | int
    nodes: str | None = None
    children: str | None = None


class _Block(msgspec.Struct, forbid_unknown_fields=True):
    block: str | int
    nodes: str | None = None


class _Tree(msgspec.Struct):
    switches: list[_Switch]


class _Blocks(msgspec.Struct):
    blocks: list[_Block]


class _Entry(msgspec.Struct):
    topology: str | int
    cluster_default: bool = False
    tree: _Tree | None = None
    block: _Blocks | None = None
    flat: object = False


def _from_yaml(text: str, source: str) -> Topology:
    """Parses topology.yaml, and takes the cluster's default topology or else the first."""
    try:
        entries = msgspec.convert(parse_yaml(text, source), list[_Entry], strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{source} is not a topology.yaml: {error}") from None
    if not entries:
        raise UserError(f"{source} describes no switch or block")
    entry = next((entry for entry in entries if entry.cluster_default), entries[0])
    where = f"{source}, topology {entry.topology!r}"
    if entry.tree:
        leaves = [(where, str(one.switch), one.nodes or "") for one in entry.tree.switches]
        return _gather("tree", leaves, source)
    if entry.block:
        leaves = [(where, str(one.block), one.nodes or "") for one in entry.block.blocks]
        return _gather("block", leaves, source)
    if entry.flat is False:
        raise UserError(f"{where}: only tree, block and flat are read")
    return Topology("flat", {}, source)


def _gather(kind: NetworkKind, leaves: Iterable[tuple[str, str, str]], source: str) -> Topology:
    """Checks and expands the leaves, each given as (where it was read, name, host list)."""
    groups: dict[str, list[str]] = {}
    total = 0
    for where, name, hostlist in leaves:
        try:
            hosts = expand(hostlist)
        except HostlistError as error:
            raise UserError(f"{where}: {error}") from None
        if (total := total + len(hosts)) > MOST_NAMES:
            raise UserError(f"{source} lists over {MOST_NAMES:,} nodes")
        if name in groups:
            raise UserError(f"{where}: {name[:40]!r} is defined twice")
        if not re.fullmatch(r"[^\s=]+", name):
            raise UserError(f"{where}: a name is one word, not {name[:40]!r}")
        if hosts:
            groups[name] = list(dict.fromkeys(hosts))
    return Topology(kind if groups else "flat", groups, source)

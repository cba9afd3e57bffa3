import json
from pathlib import Path

import pytest

from outlast.launch.topology.formats import from_addresses, parse_topology, read_topology
from outlast.run.errors import UserError

CASES = sorted(
    path for path in Path(__file__).with_name("cases").glob("*/*") if path.suffix != ".json"
)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_cases_parse_to_their_answers(path, encoding, newline, tmp_path):
    copy = tmp_path / "any-name"
    copy.write_text(path.read_text(), encoding, newline=newline)
    found = read_topology(copy)
    assert found.groups == json.loads(path.with_name("expected.json").read_text())["groups"]
    assert found.kind == ("block" if "block" in path.parent.name else "tree")


@pytest.mark.parametrize(
    ("text", "kind", "groups"),
    [
        ('SwitchName = a Nodes="n1,n2"', "tree", {"a": ["n1", "n2"]}),
        ("SwitchName=a Level=0 Nodes=(null)\nSwitchName=b Nodes=n1 New=1", "tree", {"b": ["n1"]}),
        ("SwitchName=a Nodes= LinkSpeed=1", "flat", {}),
        ("- {topology: t, block: {blocks: [{block: 7, nodes: n1}]}}", "block", {"7": ["n1"]}),
        ("- {topology: t, flat: true}", "flat", {}),
    ],
)
def test_rarer_forms(text, kind, groups):
    found = parse_topology(text, "t")
    assert (found.kind, found.groups) == (kind, groups)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "no switch or block"),
        ("\nSwitchName=a Nodes=n[1-999999999]", "line 2.*over 100,000"),
        ("SwitchName=a Nodes=n[1-60000]\nSwitchName=b Nodes=m[1-60000]", "over 100,000 nodes"),
        ("SwitchName=a Nodes=n1, n2", "expected Key=value.*'n2'"),
        ("SwitchName=a Node=n1", "node= is unknown"),
        ("SwitchName=a Nodes=n1 Nodes=n2", "given twice"),
        ("SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2", "defined twice"),
        ("SwitchName=a Nodes=n1\nBlockName=b Nodes=n2", "mixes"),
        ('SwitchName="a Nodes=n1"', "one word"),
        ("RingName=r Nodes=n1", "only trees"),
        ("Include leaves.conf", "Include"),
        ("- {topology: t, ring: {}}", "only tree, block and flat"),
        ("- {topology: t, tree: {switches: [{switch: a, node: n1}]}}", "unknown field `node`"),
        ("topology: t", "not a topology.yaml"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(UserError, match=message):
        parse_topology(text, "t")


def test_addresses():
    addresses = {"a": "top.l0.a", "b.ib": "top.l0.b.ib", "c": "l1.other", "d": "d", "e": None}
    assert from_addresses(addresses, "").groups == {"l0": ["a", "b.ib"], "l1": ["c"]}
    assert from_addresses(addresses, "block.node").kind == "block"

import pytest

from outlast.launch.topology.discovery import discover_topology

NODES = ["n1", "n2"]


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    def install(script):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)

    return install


def test_each_source_gives_way_to_a_better_one(scontrol, tmp_path):
    def leaves():
        found, notice = discover_topology(NODES, {"n1": "top.told.n1", "n2": "top.told.n2"})
        assert notice is None
        return list(found.groups)

    assert leaves() == ["told"]
    (tmp_path / "topology.conf").write_text("SwitchName=conf Nodes=n[1-2]")
    assert leaves() == ["conf"]
    (tmp_path / "topology.yaml").write_text(
        "- {topology: t, tree: {switches: [{switch: yaml, nodes: 'n[1-2]'}]}}"
    )
    assert leaves() == ["yaml"]
    scontrol("""[ "$*" = "show topology" ] && echo 'SwitchName=live Level=0 Nodes=n[1-2]'""")
    assert leaves() == ["live"]


def test_with_no_source_the_notice_gives_each_reason(scontrol, tmp_path):
    scontrol("exec /bin/sleep 60")
    (tmp_path / "topology.conf").write_text("SwitchName=far Nodes=other")
    found, notice = discover_topology(NODES, {"n1": "n1", "n2": None}, seconds=0.5)
    assert found.kind == "flat"
    for words in ("name order", "no result within 0.5 s", "none of these", "SLURM_TOPOLOGY_ADDR"):
        assert words in notice


def test_unlisted_nodes_are_named(scontrol):
    scontrol("echo SwitchName=a Nodes=n1")
    found, notice = discover_topology(NODES, {})
    assert found.groups == {"a": ["n1"]}
    assert "does not list n2" in notice

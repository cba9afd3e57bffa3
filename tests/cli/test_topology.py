import json

import pytest

from support.in_process import outlast

PLACE = ["--place", "toy", "cluster.nodes=2", "cluster.spares=1"]


@pytest.fixture
def topology(tmp_path, monkeypatch):
    (tmp_path / "topology.conf").write_text(
        "SwitchName=odd Nodes=n[1,3]\nSwitchName=even\x1b Nodes=n2\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(*arguments, status=0, slurm=tmp_path):
        monkeypatch.setenv("SLURM_CONF", str(slurm / "slurm.conf"))
        return outlast("topology", *arguments, status=status)

    return run


def test_shows_the_groups_of_a_file_or_of_slurm(topology):
    assert json.loads(topology("topology.conf", "--json").stdout)["groups"]["odd"] == ["n1", "n3"]
    assert topology().stdout == "switch odd: n[1,3] (2 nodes)\nswitch even\\x1b: n2 (1 node)\n"


def test_without_slurm_it_says_why_it_knows_nothing(topology, tmp_path):
    done = topology("--json", slurm=tmp_path / "absent")
    assert json.loads(done.stdout)["groups"] == {}
    assert "scontrol failed" in done.stderr


def test_places_a_run(topology):
    summary, *rest = topology("topology.conf", *PLACE).stdout.splitlines()
    assert "0 B per step crosses leaf switches, against" in summary
    assert rest == ["ranks 0-1: n[1,3] on odd", "spares: n2"]
    done = topology(*PLACE, "--nodes", "n[4,3,1]", "--json")
    assert json.loads(done.stdout)["placement"]["active"] == ["n3", "n1"]
    assert "does not list n4" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.conf"], "cannot read absent.conf"),
        (["--nodes", "n1"], "go with --place"),
        ([*PLACE, "--nodes", "n1"], "needs 2 nodes and has 1"),
        ([*PLACE, "--nodes", "n[1-999999999]"], "over 100,000"),
    ],
)
def test_bad_input(topology, arguments, message):
    assert message in topology(*arguments, status=2).stderr

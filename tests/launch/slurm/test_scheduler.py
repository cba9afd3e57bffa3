"""How the nodes reach each other. Jobs on the production profile train on dual-stack hosts."""

import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from outlast.launch.agent.diagnostics import address_of
from outlast.launch.slurm import scheduler, site
from outlast.launch.slurm.commands import clean_environment
from outlast.launch.slurm.submission import Submission
from outlast.run.errors import UserError
from outlast.run.link.messages import LISTEN_ADDRESS
from outlast.run.settings import load_settings
from outlast.train.entry import joining


def resolving_to(monkeypatch, *addresses):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(scheduler, "node_lines", lambda *_: [("n1", "n1")])
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda _, *rest, **named: [resolve(each, *rest, **named)[0] for each in addresses],
    )


@pytest.mark.parametrize(
    ("addresses", "own"), [(["::1", "127.0.0.1"], "127.0.0.1"), (["::1"], "::1")]
)
def test_the_supervisor_listens_on_ipv4_if_the_nodes_have_it(monkeypatch, addresses, own):
    resolving_to(monkeypatch, *addresses)
    assert scheduler._own_address(["n1"]) == own


def test_a_rank_hosts_the_store_on_an_ipv6_address(monkeypatch):
    monkeypatch.setenv(LISTEN_ADDRESS, "::1")
    monkeypatch.setattr(joining, "_hosted_stores", stores := [])
    port = joining._host_store()
    stores[0].set("key", "value")
    assert type(stores[0])("::1", port).get("key") == b"value"


def test_an_interface_is_used_by_its_ipv4_address_or_else_its_ipv6_one(monkeypatch):
    def having(*addresses):
        families = {True: socket.AF_INET6, False: socket.AF_INET}
        return [SimpleNamespace(family=families[":" in each], address=each) for each in addresses]

    interfaces = {
        "eth0": having("10.0.0.1", "fd00::1"),
        "ib0": having("fd00::2", "fe80::2%ib0"),
        "ib1": having("fe80::3%ib1"),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert [address_of("eth0"), address_of("ib0")] == ["10.0.0.1", "fd00::2"]
    with pytest.raises(UserError, match="Try one of eth0, ib0"):
        address_of("ib1")


def test_on_slingshot_steps_keep_the_jobs_network_and_no_agent_is_revived(monkeypatch):
    resolving_to(monkeypatch, "127.0.0.1")
    monkeypatch.setattr(site, "call", lambda *_: "SwitchType              = switch/hpe_slingshot\n")
    monkeypatch.setenv("SLURM_NETWORK", "disable_rdzv_get")
    assert clean_environment()["SLURM_NETWORK"] == "disable_rdzv_get"
    record = type("Record", (dict,), {"nodes": ["n1"], "is_batch": True})
    job = SimpleNamespace(
        record=record(JobID="1", BatchHost="n1", Partition=""), submission=Submission(Path("0001"))
    )
    agents = scheduler.SlurmScheduler(load_settings("toy"), (), job)
    assert "Slingshot" in agents.spare_jobs.obstacle
    with pytest.raises(OSError, match="Slingshot"):
        agents.revive("n1")

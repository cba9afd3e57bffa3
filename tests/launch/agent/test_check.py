"""An agent's answer to a health check."""

from types import SimpleNamespace

from outlast.launch import protocol as wire
from outlast.launch.agent.agent import Agent
from outlast.launch.health.monitor import HealthMonitor
from outlast.run.settings.health import Health


def test_data_that_cannot_be_opened_is_a_finding_until_it_is_back(tmp_path):
    agent, index = SimpleNamespace(_monitor=HealthMonitor(Health(), 0)), tmp_path / "text.idx"
    check = wire.CheckHealth(False, [str(index)])
    (finding,) = Agent._check(agent, check).findings
    assert (finding.check, finding.severity, finding.may_pass) == ("data", "exclude", True)
    assert f"cannot open {index}" in finding.message
    index.touch()
    assert Agent._check(agent, check).findings == []

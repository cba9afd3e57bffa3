import io
import logging
import re
import sys

import pytest

from outlast.run.system.logs import configure_logging, log, log_report


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    monkeypatch.setattr(log, "handlers", list(log.handlers))
    configure_logging(times=False)


def test_information_goes_to_stdout_and_trouble_to_stderr(capsys):
    log.debug("hidden")
    log.info("step 1")
    log.warning("slow")
    log.error("broken")
    assert capsys.readouterr() == ("step 1\n", "outlast: warning: slow\noutlast: broken\n")


def test_a_kept_log_has_a_time_on_each_line(capsys):
    configure_logging(times=True)
    log.info("one\ntwo")
    time = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(f"{time} one\n{time} two\n", capsys.readouterr().out)


def test_a_report_in_a_kept_log_keeps_its_layout(capsys):
    configure_logging(times=True)
    log_report("steps lost\n  unknown")
    assert capsys.readouterr().out == "steps lost\n  unknown\n"


def test_quoted_text_cannot_command_the_terminal(capsys):
    log.info("\x1b[2J100%")
    assert capsys.readouterr().out == "\\x1b[2J100%\n"


def test_a_closed_stream_costs_only_its_own_lines(capsys, monkeypatch):
    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        log.info("lost")
        log.warning("kept")
    assert capsys.readouterr() == ("", "outlast: warning: kept\n")


def test_a_scripts_own_logging_sees_nothing_of_outlasts(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(stream)])
    log.warning("ours")
    logging.getLogger("script").warning("theirs")
    assert stream.getvalue() == "theirs\n"

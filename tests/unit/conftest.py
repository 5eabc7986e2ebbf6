import sys

import pytest

from convsmith.cli.app import main


@pytest.fixture
def convsmith(monkeypatch, capsys):
    """Runs a command; returns its output, or if it fails with one its message. With `fails=None` it may do either."""

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["convsmith", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        assert fails in (None, bool(stop.value.code)), stop.value.code
        return stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().out

    return run

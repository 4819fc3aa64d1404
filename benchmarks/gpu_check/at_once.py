"""A pytest plugin that prints each failure as it happens. pytest's own summary would be lost when time runs out."""

import os
import sys

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.option.no_summary = True
        config.pluginmanager.register(_Printer(config))


class _Printer:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            terminal = self._config.get_terminal_writer()
            terminal.line(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
            terminal.flush()

    pytest_collectreport = pytest_runtest_logreport


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    """After an illegal access every later test of the process would fail too. xdist replaces a worker that is gone."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
                print(f"\nFAILED {item.nodeid} has left the GPU unusable: {error}", file=sys.stderr, flush=True)
            os._exit(1)

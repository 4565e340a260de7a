"""These tests prove nqk against other libraries, so one that did not run has failed."""

import os

import pytest

# Keras reads this once, as it is imported.
os.environ["KERAS_BACKEND"] = "torch"


def _failed_if_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"tests/hosts allows no skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))

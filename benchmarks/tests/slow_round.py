"""A pytest plugin under which `nqk.round` is sure to miss its goal."""

import time

import nqk


def pytest_configure():
    nqk.round = lambda *arguments, **options: time.sleep(0.2)

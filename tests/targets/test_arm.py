"""`make test-arm` is only worth something on Arm."""

import platform

from nqk._runtime import target


def test_python_and_the_kernels_are_arms():
    assert platform.machine() in ("aarch64", "arm64")
    assert target.IS_ARM

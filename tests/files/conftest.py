from tests.cli.conftest import plain_environment, report  # noqa: F401

from tests.support.fixtures import llama, out, plain_environment, quantize, report  # noqa: F401

import pytest

from nqk._containers.gguf.converter.process import converter_in


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of llama.cpp's converter. One process serves all of a module's tests."""
    from tests.containers.gguf.converter_cases import copy_checkout  # It needs torch.

    converter = converter_in(folder := copy_checkout(tmp_path_factory.mktemp("checkout")))
    yield folder
    converter.end()

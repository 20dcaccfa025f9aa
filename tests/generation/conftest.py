import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """These models are too small to gain from more, and threads stall on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    pytest.importorskip("transformers")
    from tests.generation.support import import_peer

    return import_peer(tmp_path_factory.mktemp("generation"))

import pytest
from L0.run_parallel.ranks import Ranks


@pytest.fixture(scope="session")
def rank(tmp_path_factory):
    """The pair of ranks. Inside an `on_ranks` scenario the same argument is the rank's number."""
    pair = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()

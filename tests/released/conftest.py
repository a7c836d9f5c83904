import pytest

from tests.released.cases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of one release's data, which tests must not change."""
    return request.param

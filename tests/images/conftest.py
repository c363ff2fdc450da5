import pytest

from tests.images.host import hosting


@pytest.fixture
def host():
    with hosting() as server:
        yield server

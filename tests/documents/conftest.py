import pytest

from tests.documents.host import hosting


@pytest.fixture
def host():
    with hosting() as server:
        yield server

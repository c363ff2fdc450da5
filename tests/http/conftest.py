import pytest

from testbed.server import serving
from tests.http.helpers import http_client, openai_client
from tests.support.sharing import variant


@pytest.fixture(scope="package")
def url(miniature_llm):
    with serving(variant(miniature_llm)) as url:
        yield url


@pytest.fixture(scope="package")
def http(url):
    with http_client(url) as client:
        yield client


@pytest.fixture(scope="package")
def client(url):
    with openai_client(url) as client:
        yield client


@pytest.fixture(scope="package")
def demo_client(demo_llm):
    with serving(variant(demo_llm)) as url, openai_client(url) as client:
        yield client

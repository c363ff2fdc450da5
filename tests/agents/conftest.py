import pytest

from mistral_serve import LLM, Settings
from tests.http.helpers import http_client, openai_client
from tests.support import scripted
from tests.support.server import serving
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
def reasoner(reasoner_llm):
    with serving(variant(reasoner_llm)) as url, openai_client(url) as client:
        yield client


@pytest.fixture(scope="package")
def caller():
    settings = Settings(model=str(scripted.caller(11)), device="cpu", quantization="none", kv_cache_tokens=1024)
    with LLM(settings) as llm, serving(llm) as url, openai_client(url) as client:
        yield client

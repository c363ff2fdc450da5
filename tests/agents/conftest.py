import pytest

from mistral_serve import LLM, Settings
from testbed import scripted
from testbed.server import serving
from tests.http.conftest import client, http, url  # noqa: F401
from tests.http.helpers import openai_client
from tests.support.sharing import variant


@pytest.fixture(scope="package")
def reasoner(reasoner_llm):
    with serving(variant(reasoner_llm)) as address, openai_client(address) as own_client:
        yield own_client


@pytest.fixture(scope="package")
def caller():
    settings = Settings(model=str(scripted.caller(11)), device="cpu", quantization="none", kv_cache_tokens=1024)
    with LLM(settings) as llm, serving(llm) as address, openai_client(address) as own_client:
        yield own_client

"""An engine and two logged models on the default settings. No other test uses them, so their caches stay alike."""

import pytest

from mistral_serve import LLM, Settings, log_mlflow_model
from tests.mlflow.conftest import store
from tests.mlflow.support import loaded

__all__ = ["store"]


@pytest.fixture(scope="package")
def llm(miniature, store):
    with LLM(Settings(model=str(miniature))) as llm:
        yield llm


@pytest.fixture(scope="package")
def table_model(llm):
    with loaded(log_mlflow_model(llm.settings)) as model:
        yield model


@pytest.fixture(scope="package")
def chat_model(llm):
    with loaded(log_mlflow_model(llm.settings, chat=True)) as model:
        yield model

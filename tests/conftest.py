import gc
import logging
import os
from functools import lru_cache

import pytest

from testbed import models, scripted

for name in [name for name in os.environ if name.startswith("MISTRAL_SERVE_")]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="true", HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", RAY_USAGE_STATS_ENABLED="0"
)
os.environ["OMP_WAIT_POLICY"] = "passive"  # some tests ask for more threads than there are cores
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers fill the cores

try:
    from hypothesis import settings
except ImportError:  # `make gpu-check` installs nothing
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Closing an engine collects garbage, which would walk through all that torch and MLflow hold each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def log_handlers(monkeypatch):
    """A command that runs in this process logs to its test's stderr, which is closed afterwards."""
    log = logging.getLogger("mistral_serve")
    monkeypatch.setattr(log, "handlers", list(log.handlers))


@pytest.fixture(scope="session")
def miniature():
    return models.miniature()


@pytest.fixture(scope="session")
def transplant():
    return models.transplant()


@pytest.fixture(scope="session")
def demo():
    from mistral_serve import Settings
    from mistral_serve.checkpoint.locate import find_checkpoint

    return find_checkpoint(Settings(model="demo"), weights=True).folder


@pytest.fixture(scope="session", autouse=True)
def kept_encoders():
    """Mistral's tokenizer takes seconds to load. The product keeps only the last, and tests go back and forth."""
    from mistral_serve.chat import encoders

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoders, "_load_encoder", lru_cache(6)(encoders._load_encoder.__wrapped__))
        yield


def _shared_llm(model, **settings):
    from mistral_serve import LLM, Settings

    fixed = {"device": "cpu", "kv_cache_tokens": 8192, "allow_private_image_hosts": True}
    with LLM(Settings(model=str(model), **fixed, **settings)) as llm:
        yield llm


@pytest.fixture(scope="session")
def default_llm(miniature):
    """As users run a model: in NF4, on our kernels."""
    yield from _shared_llm(miniature)


@pytest.fixture(scope="session")
def miniature_llm(miniature):
    """Exact. It never stops by itself: give it max_tokens."""
    yield from _shared_llm(miniature, quantization="none", dtype="float32")


@pytest.fixture(scope="session")
def demo_llm():
    """On the default settings. It can read and see."""
    yield from _shared_llm("demo")


@pytest.fixture(scope="session")
def reasoner_llm():
    """It thinks `scripted.THOUGHT`, and answers `scripted.ANSWER`."""
    yield from _shared_llm(scripted.reasoner())

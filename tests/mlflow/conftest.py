import pytest

from mistral_serve import Settings, log_mlflow_model
from tests.mlflow.support import loaded


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    """A SQLite tracking server and registry, for this process and its children."""
    import mlflow

    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.setenv("MLFLOW_EXPERIMENT_NAME", "tests")
        patch.setenv("MISTRAL_SERVE_DEVICE", "cpu")
        patch.setenv("MISTRAL_SERVE_KV_CACHE_TOKENS", "1024")
        for name in ("MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_ID"):
            patch.delenv(name, raising=False)
        patch.chdir(folder)  # artifacts go to ./mlruns
        mlflow.create_experiment("tests")
        yield folder


@pytest.fixture(scope="package")
def exact(miniature):
    """The settings under which a logged miniature answers as `miniature_llm` does."""
    return Settings(model=str(miniature), quantization="none", dtype="float32")


@pytest.fixture(scope="package")
def table_uri(store, exact):
    return log_mlflow_model(exact, register="miniature")


@pytest.fixture(scope="package")
def chat_uri(store, exact):
    return log_mlflow_model(exact, chat=True, entrypoint=True)


@pytest.fixture(scope="package")
def table_model(table_uri):
    with loaded(table_uri) as model:
        yield model


@pytest.fixture(scope="package")
def chat_model(chat_uri):
    with loaded(chat_uri) as model:
        yield model

from tests.mlflow.conftest import chat_model, chat_uri, exact, store, table_model, table_uri

__all__ = ["chat_model", "chat_uri", "exact", "store", "table_model", "table_uri"]

"""MLflow and Databricks. Importing this package imports neither."""

from mistral_serve.entrypoints.mlflow.log import log_mlflow_model

__all__ = ["log_mlflow_model"]

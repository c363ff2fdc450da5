"""MLflow and Databricks. Importing this package imports neither."""

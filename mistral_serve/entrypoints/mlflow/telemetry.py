import os


def turn_off_telemetry() -> None:
    """MLflow reports its use unless told not to. It asks before each report, so this works after its import too."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

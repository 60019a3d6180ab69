# MLflow, in a local database or at MLFLOW_TRACKING_URI; an extra.
kind: mlflow

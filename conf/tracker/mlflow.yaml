# MLflow, in a local database or at MLFLOW_TRACKING_URI; needs the mlflow extra.
kind: mlflow

"""Using a finished run: loading, generating, scoring and forecasting."""

"""Using a finished run: loading, generating, scoring and forecasting."""

import runner.model  # noqa: F401  (its settings must precede any import of the libraries)

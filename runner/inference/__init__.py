"""Using a finished run: loading, generating, scoring and forecasting."""

import runner.preload  # noqa: F401

"""What is made from a trained run: `adapter/`, the merged `model/` and their model cards."""

import runner.model  # noqa: F401  (its settings must precede any import of the libraries)

"""The training loop, with its optimizer, callbacks, evaluation, checkpoints and metric logs."""

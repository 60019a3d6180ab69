# Search ranges with Optuna, and prune weak trials.
kind: tpe

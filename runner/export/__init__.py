"""What is made from a trained run: `adapter/`, the merged `model/` and their model cards."""

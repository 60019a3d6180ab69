"""Writes a trained run's exports: `adapter/`, the merged `model/`, model cards and GGUF files."""

"""Loads base models, tokenizers and adapters, and plans a run before any weight is loaded."""

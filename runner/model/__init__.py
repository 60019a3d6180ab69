"""Base models, tokenizers and adapters, and the plan of a run that needs none of their weights."""

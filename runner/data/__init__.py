"""Turns data files into batches of tokens: reading, splitting, templating and tokenizing."""

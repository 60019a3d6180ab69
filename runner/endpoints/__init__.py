"""Calls models behind an OpenAI-compatible API."""

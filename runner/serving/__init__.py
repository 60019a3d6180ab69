"""Serves a model through an OpenAI-compatible API."""

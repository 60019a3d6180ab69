"""Generates text for many prompts at once."""

"""Infers `data.schema`, checks answers against it, and spells them as generation will."""

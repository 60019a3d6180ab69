"""Turns records of any format into the one row type."""

"""Finds, checks and decodes the images of rows, and turns them into tokens."""

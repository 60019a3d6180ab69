"""Finds the images of rows, and turns them into tokens."""

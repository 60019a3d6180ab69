"""Processes, signals, threads, messages and lazy imports."""

"""Helpers for child processes, signals, threads, console messages and slow imports."""

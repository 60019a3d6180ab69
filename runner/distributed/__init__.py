"""Starts the ranks of a job, and lets them communicate."""

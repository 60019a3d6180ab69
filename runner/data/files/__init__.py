"""Turns the bytes of users' files into records, and writes records back."""

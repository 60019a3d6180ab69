# Find the rate and the rank, with no grid typed.
kind: auto

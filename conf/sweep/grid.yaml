# Train every combination to the end.
kind: grid

# Train every combination of the swept values to the end.
kind: grid

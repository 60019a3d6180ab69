# Train every weight.
kind: none

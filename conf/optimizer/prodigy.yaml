# Prodigy, which finds its own step size; use a learning rate near 1.
kind: prodigy

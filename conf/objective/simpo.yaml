# SimPO on preference pairs: compares the answers' mean log-probabilities, with no reference model.
kind: simpo

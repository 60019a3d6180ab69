# SimPO, on pairs, by the answers' mean log-probabilities, with no reference.
kind: simpo

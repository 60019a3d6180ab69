# Pause all trials early and continue the best.
kind: halving

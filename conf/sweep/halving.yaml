# Pause all trials early and continue only the best.
kind: halving

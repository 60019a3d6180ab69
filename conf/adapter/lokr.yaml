# LoKr: a Kronecker-product update of every linear layer but the head.
kind: lokr
targets: all-linear

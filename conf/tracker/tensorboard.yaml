# TensorBoard logs in each run's folder; needs the tensorboard extra.
kind: tensorboard

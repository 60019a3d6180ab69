# TensorBoard, in each run's folder; an extra.
kind: tensorboard

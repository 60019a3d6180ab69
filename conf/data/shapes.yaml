# Generated pictures of one coloured shape, each with a short description.
train: sample:shapes.parquet

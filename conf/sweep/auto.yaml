# Search for the learning rate and the LoRA rank, with no list of values to write.
kind: auto

# 1 MB of model-written children's stories.
train: sample:stories.jsonl

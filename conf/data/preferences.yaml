# Model-written pairs of a better and a worse answer.
train: sample:preferences.jsonl

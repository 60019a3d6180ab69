# Questions on one sentence each, with an answer of one word.
train: sample:questions.jsonl

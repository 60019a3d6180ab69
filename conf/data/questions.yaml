# Questions about a single sentence, each with a one-word answer.
train: sample:questions.jsonl

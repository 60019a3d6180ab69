# Model-written instructions and answers, in the Alpaca format.
train: sample:instructions.jsonl

# Model-written fables, which are not among the rows of data=stories.
train: sample:story_examples.jsonl

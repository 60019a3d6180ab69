# Model-written fables, apart from the stories.
train: sample:story_examples.jsonl

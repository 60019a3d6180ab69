# The rows of data=instructions, followed by model-written chats.
train:
  - sample:instructions.jsonl
  - sample:chats.jsonl

# Only metrics.jsonl.
kind: none

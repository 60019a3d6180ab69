# No tracker; metrics are written only to metrics.jsonl.
kind: none

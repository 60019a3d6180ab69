# The first 50,000 rows of TinyStories, from the Hub.
train:
  - path: roneneldan/TinyStories
    split: train[:50000]
bad_rows: drop

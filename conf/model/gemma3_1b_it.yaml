# Gemma 3 1B, instruction-tuned; gated, so log in to the Hub first.
source: google/gemma-3-1b-it

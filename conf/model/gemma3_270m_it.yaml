# Gemma 3 270M, instruction-tuned; gated, so log in to the Hub first.
source: google/gemma-3-270m-it

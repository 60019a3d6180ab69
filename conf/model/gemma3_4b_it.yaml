# Gemma 3 4B, instruction-tuned, with a vision tower; gated, so log in to the Hub first.
source: google/gemma-3-4b-it

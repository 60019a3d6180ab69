# Llama 2 7B; gated, so log in to the Hub first.
source: meta-llama/Llama-2-7b-hf

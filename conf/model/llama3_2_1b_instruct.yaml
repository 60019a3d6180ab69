# Llama 3.2 1B Instruct; gated, so log in to the Hub first.
source: meta-llama/Llama-3.2-1B-Instruct

# Llama 3.2 3B Instruct; gated, so log in to the Hub first.
source: meta-llama/Llama-3.2-3B-Instruct

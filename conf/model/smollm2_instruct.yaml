# SmolLM2-135M-Instruct, with a ChatML template.
source: HuggingFaceTB/SmolLM2-135M-Instruct

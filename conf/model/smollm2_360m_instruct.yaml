# SmolLM2-360M-Instruct, with a ChatML template.
source: HuggingFaceTB/SmolLM2-360M-Instruct

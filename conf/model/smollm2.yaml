# SmolLM2-135M, a base model of the Llama family.
source: HuggingFaceTB/SmolLM2-135M

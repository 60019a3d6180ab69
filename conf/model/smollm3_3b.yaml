# SmolLM3-3B, a chat model that reasons.
source: HuggingFaceTB/SmolLM3-3B

# SmolVLM-256M-Instruct, which takes images and text.
source: HuggingFaceTB/SmolVLM-256M-Instruct

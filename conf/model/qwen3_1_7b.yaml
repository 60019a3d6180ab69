# Qwen3-1.7B, a chat model that reasons and calls tools.
source: Qwen/Qwen3-1.7B

# Qwen3-0.6B, a chat model that reasons and calls tools.
source: Qwen/Qwen3-0.6B

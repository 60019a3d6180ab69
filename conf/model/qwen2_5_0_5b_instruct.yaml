# Qwen2.5-0.5B-Instruct, a chat model that calls tools.
source: Qwen/Qwen2.5-0.5B-Instruct

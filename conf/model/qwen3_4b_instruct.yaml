# Qwen3-4B-Instruct-2507, a chat model that calls tools and does not reason.
source: Qwen/Qwen3-4B-Instruct-2507

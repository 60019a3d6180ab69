# GRPO: samples answers to prompts, and learns from their objective.rewards.
kind: grpo

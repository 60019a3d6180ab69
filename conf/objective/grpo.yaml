# GRPO: samples answers to prompts, and learns from how objective.rewards scores them.
kind: grpo

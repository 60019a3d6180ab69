# Teach a wordy model to answer in one word, from rewards alone, with GRPO.
defaults:
  - override /model: smollm2_instruct
  - override /data: questions
  - override /objective: grpo
  - override /adapter: all_linear
objective:
  rewards:  # add your own function of (answer, row) as {_target_: module.function}
    - exact_match
    - token_f1  # gives partial credit, so the model can learn before its first exact match
  samples: 8
  max_new_tokens: 16
train:
  learning_rate: 3e-4
  batch_size: 4  # counts prompts, each with all its sampled answers
  max_steps: 30
  log_every: 5

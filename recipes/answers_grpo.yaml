# Teach a wordy model to answer in one word, from rewards alone, with GRPO.
defaults:
  - override /model: smollm2_instruct
  - override /data: questions
  - override /objective: grpo
  - override /adapter: all_linear
objective:
  rewards:  # your own is {_target_: module.function}, a function of (answer, row)
    - exact_match
    - token_f1  # gives part marks, so that there is something to learn before the first hit
  samples: 8
  max_new_tokens: 16
train:
  learning_rate: 3e-4
  batch_size: 4  # prompts, each with its samples
  max_steps: 30
  log_every: 5

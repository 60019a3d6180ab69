# AdamW with 8-bit state, from bitsandbytes.
kind: adamw_8bit

# DistilGPT2, 82M parameters.
source: distilbert/distilgpt2

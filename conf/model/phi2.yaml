# Phi-2, 2.7B parameters.
source: microsoft/phi-2

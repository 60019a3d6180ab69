"""With this folder on PYTHONPATH, every Python process has the card that SIMULATED_GPU names.

PYTHONPATH=$PWD/tests/simulation SIMULATED_GPU=t4 python -m runner recipe=instruct_lora
"""

import os
import sys

# multiprocessing's helper needs no card, and importing torch takes seconds.
if os.environ.get("SIMULATED_GPU") and "resource_tracker" not in " ".join(sys.orig_argv):
    import simulated_card

    simulated_card.install(os.environ["SIMULATED_GPU"], int(os.environ.get("SIMULATED_GPUS", 2)))

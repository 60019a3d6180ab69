"""Lets TRL's DPO and GRPO run on a CPU, by a plain stand-in for its Triton kernel."""

import torch
from trl.trainer import utils


class PlainLogProbs:
    @staticmethod
    def apply(hidden, weight, bias, labels, temperature, chunk, softcap, scale, outputs):
        assert (softcap, scale or 1) == (None, 1)
        logits = torch.nn.functional.linear(hidden, weight, bias).float()
        logits = logits if temperature == 1 else logits / temperature
        every = logits.log_softmax(-1)
        figures = {
            "entropy": lambda: -(every.exp() * every).sum(-1),
            "log_sum_sq_probs": lambda: (2 * every).logsumexp(-1),
            "mean_logits": lambda: logits.mean(-1),
            "is_top1": lambda: logits.argmax(-1) == labels,
        }
        with torch.no_grad():
            asked = [take() if name in outputs else None for name, take in figures.items()]
        return every.gather(1, labels[:, None])[:, 0], *asked


def install():
    # Later releases fall back by themselves. Earlier ones fail with Triton installed, too.
    if not hasattr(utils, "_use_triton"):
        utils._ChunkedLogProbFunction = PlainLogProbs

"""Computes the loss that balances a model's experts over the rows of all ranks.

That loss multiplies two means over a step's tokens: how often each expert is chosen, and how likely
the router finds it. The model's own term covers only one rank's rows, so it would depend on the
number of ranks.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from runner.distributed.ranks import ProcessGroup


def has_usual_expert_loss(config: PreTrainedConfig) -> bool:
    """Returns whether the config names the weight and the experts for a token as Mixtral's does."""
    text_config = config.get_text_config()
    has_top_k = hasattr(text_config, "num_experts_per_tok")
    # Doge chooses its experts with two keys, and so has another formula.
    return has_top_k and _weight(config) is not None and text_config.model_type != "doge"


def _weight(config: PreTrainedConfig) -> Any:
    text_config = config.get_text_config()
    return getattr(text_config, "router_aux_loss_coef", getattr(text_config, "aux_loss_coef", None))


def loss_over_all_ranks(
    output: Any, config: PreTrainedConfig, mask: Tensor, targets: int
) -> Tensor:
    """Returns the model's mean loss, with the balancing term of the whole step in place of its own.

    `mask` marks the tokens that count, and `targets` is this rank's number of trained tokens. The
    caller weights the result by that number. All ranks make this call once in a step.
    """
    top_k = config.get_text_config().num_experts_per_tok
    counts = mask.flatten().float()[:, None]
    chosen, likelihood = [], []
    for logits in output.router_logits:
        probabilities = logits.softmax(-1)
        is_chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1)
        chosen.append((is_chosen * counts).sum(0))
        likelihood.append((probabilities * counts).sum(0))
    own_likelihood = torch.stack(likelihood).sum(0)
    own_sums = torch.cat([torch.stack(chosen).sum(0), own_likelihood.detach()]).tolist()
    own_tokens = len(chosen) * float(counts.sum())
    tokens, all_targets, *sums = ProcessGroup.current().sum(own_tokens, targets, *own_sums)
    mean_chosen, mean_likelihood = (own_likelihood.new_tensor(sums) / tokens).chunk(2)
    # Only this rank's tokens get a gradient here, and it has to count for the whole step's targets.
    own_share = (own_likelihood - own_likelihood.detach()) / tokens * all_targets / max(targets, 1)
    balance = len(mean_chosen) * (mean_chosen * (mean_likelihood + own_share)).sum()
    return output.loss + _weight(config) * (balance - output.aux_loss)

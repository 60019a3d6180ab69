"""Makes the embedding rows of chat tokens trainable if the base model never learnt those tokens.

With these rows frozen, an adapter could not teach the model to write its stop token.
"""

from runner.errors import UserError
from runner.model.plan import RunPlan
from runner.model.traits import embedding_and_head
from runner.model.untrained_tokens import untrained_tokens
from runner.system.console import log


def _adapts_embeddings(plan: RunPlan) -> bool:
    """Returns whether the adapter targets the input embedding or the output head.

    PEFT cannot train single token rows of a layer that it also adapts.
    """
    layers = embedding_and_head(plan.skeleton)
    is_trained = any(weight.requires_grad for layer in layers for weight in layer.parameters())
    return is_trained and not plan.vocabulary.trained_tokens


def with_untrained_tokens(plan: RunPlan) -> tuple[RunPlan, list[str]]:
    """Makes the run also train the embeddings of chat tokens that its base model never learnt.

    Returns the updated `RunPlan` and those tokens. The base model's weights must be on disk. If the
    embeddings have to stay frozen, a warning is logged and the `RunPlan` is returned unchanged.
    """
    tokens = untrained_tokens(plan)
    if not tokens:
        return plan, []
    finding = f"The base never learnt {', '.join(tokens)}"
    if plan.recipe.vocab.untrained == "freeze" or _adapts_embeddings(plan):
        log.warning(
            f"{finding}, and these rows stay frozen, so the model may never write them or stop at "
            "them. vocab.untrained=train trains them, unless the adapter targets their layer."
        )
        return plan, tokens
    if plan.recipe.hardware.backend == "unsloth":
        raise UserError(
            f"{finding}, so an adapter could not learn to stop, and Unsloth cannot train single "
            "rows. Type vocab.train=all, or hardware=auto."
        )
    log.info(f"{finding}, so these tokens' rows are trained too.")
    return plan.with_trained_tokens(tokens), tokens

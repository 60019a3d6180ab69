"""Trains the rows of chat tokens that the base never learnt, as no adapter could learn to stop."""

from runner.errors import UserError
from runner.model.plan import RunPlan
from runner.model.untrained_tokens import untrained_tokens
from runner.system.console import log


def _adapts_embeddings(plan: RunPlan) -> bool:
    """Whether the adapter already changes the embedding or the head. PEFT cannot do both."""
    ends = (plan.skeleton.get_input_embeddings(), plan.skeleton.get_output_embeddings())
    trained = any(weight.requires_grad for layer in ends for weight in layer.parameters())
    return trained and not plan.vocabulary.trained_tokens


def with_untrained_rows(plan: RunPlan) -> tuple[RunPlan, list[str]]:
    """The plan once the base's weights are on disk, and the tokens that the base never learnt."""
    if not (tokens := untrained_tokens(plan)):
        return plan, []
    found = f"The base never learnt {', '.join(tokens)}"
    if plan.recipe.vocab.untrained == "freeze" or _adapts_embeddings(plan):
        log.warning(
            f"{found}, and these rows stay frozen, so the model may never write them or stop at "
            "them. vocab.untrained=train trains them, unless the adapter targets their layer."
        )
        return plan, tokens
    if plan.recipe.hardware.backend == "unsloth":
        raise UserError(
            f"{found}, so an adapter could not learn to stop, and Unsloth cannot train single "
            "rows. Type vocab.train=all, or hardware=auto."
        )
    log.info(f"{found}, so these tokens' rows are trained too.")
    return plan.training_rows_of(tokens), tokens

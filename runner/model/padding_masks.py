"""Builds the attention masks of padded batches without waiting for the GPU.

Transformers reads each padding mask back from the device, to learn whether it can leave the mask
out and use a faster kernel. The code that padded the batch knows that already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS


@contextmanager
def known_padding(precedes_tokens: bool) -> Iterator[None]:
    """Tells transformers' masks in the block whether any padding comes before a row's tokens.

    If none does, causal attention already hides the padding from all real tokens.
    """
    originals = {name: ALL_MASK_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "eager")}

    def sdpa_mask(**options: Any) -> Any:
        # Transformers allows the skip only for masks that are plainly causal.
        if precedes_tokens:
            options["allow_is_causal_skip"] = False
        elif options.get("allow_is_causal_skip"):
            options["attention_mask"] = None
        return originals["sdpa"](**options)

    def eager_mask(dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """Returns the same mask as transformers, which would copy its zero from the host."""
        visible = originals["sdpa"](**options | {"allow_is_causal_skip": False})
        if visible is None:
            return None
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)

    ALL_MASK_ATTENTION_FUNCTIONS.update(sdpa=sdpa_mask, eager=eager_mask)
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS.update(originals)

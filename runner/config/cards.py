"""The GPUs that `check --on` plans for, and the reading of their names.

docs/planning.md gives the sources of the figures.
"""

import re
from dataclasses import dataclass

from runner.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Card:
    """One kind of GPU, with its published peak rates."""

    key: str
    """The name by which `--on` takes the card."""
    name: str
    gibibytes: float
    """The memory that torch reports, which is less than the advertised size."""
    gigabytes_per_second: float
    """The bandwidth of the card's memory."""
    teraflops: float
    """The dense rate of 16-bit matrix products that accumulate in float32."""
    float32_teraflops: float
    tf32_teraflops: float
    sustained: tuple[float, float]
    """The highest and the lowest share of `teraflops` that large products are assumed to reach."""
    has_bf16: bool = True
    has_nvlink: bool = False

    @property
    def memory(self) -> int:
        return int(self.gibibytes * 2**30)


# The T4 and the L4 may draw only about 70 W, so they stay far below their peak rates.
CARDS = {
    card.key: card
    for card in [
        Card("t4", "T4", 14.56, 320, 65, 8.1, 8.1, (0.55, 0.25), has_bf16=False),
        Card("l4", "L4", 22.03, 300, 121, 30.3, 60, (0.6, 0.35)),
        Card("rtx4090", "RTX 4090", 23.43, 1008, 165, 82.6, 82.6, (1.0, 0.7)),
        Card("a100", "A100 40GB", 39.49, 1555, 312, 19.5, 156, (0.85, 0.6), has_nvlink=True),
        Card("a100-80gb", "A100 80GB", 79.15, 2039, 312, 19.5, 156, (0.85, 0.6), has_nvlink=True),
        Card("h100", "H100 SXM", 79.18, 3350, 989, 67, 495, (0.75, 0.5), has_nvlink=True),
        Card("h200", "H200 SXM", 139.8, 4800, 989, 67, 495, (0.75, 0.5), has_nvlink=True),
    ]
}
"""The cards by their keys, with the least memory first."""

_SPELLINGS = {
    "t4": r"t4(16g?)?",
    "l4": r"l4(24g?)?",
    "rtx4090": r"(rtx)?4090(24g?)?",
    "a100": r"a100(40g?)?",
    "a100-80gb": r"a10080g?",
    "h100": r"h100(80g?)?",
    "h200": r"h200(141g?)?",
}
_FILLER = re.compile(r"nvidia|tesla|geforce|sxm[45]?(?!\d)|hbm\de?|(?<=g)i?b|[\s_-]")
_COUNT_FIRST = re.compile(r"(?P<count>\d{1,4})\s*x(?P<name>.+)")
_COUNT_LAST = re.compile(r"(?P<name>.+?)(:|(?<!rt)x)\s*(?P<count>\d{1,3})")


@dataclass(frozen=True)
class Rental:
    """A machine with GPUs of one kind, for which a run is planned."""

    card: Card
    count: int | None = None
    """The number of cards in the machine, or None for as many as the recipe asks for."""


def read_rental(text: object) -> Rental:
    """Reads a card's name as people type it, such as `H100`, `RTX 4090`, `8xh100` or `t4:2`."""
    name = str(text).lower().strip()
    count = None
    if counted := _COUNT_FIRST.fullmatch(name) or _COUNT_LAST.fullmatch(name):
        name = counted["name"]
        count = int(counted["count"])
    name = _FILLER.sub("", name)
    key = next((key for key, pattern in _SPELLINGS.items() if re.fullmatch(pattern, name)), None)
    if key is None:
        hint = did_you_mean(name, CARDS)
        raise UserError(
            f"--on: there are no figures for the card {text!r:.40}.{hint} "
            f"The cards are {', '.join(CARDS)}."
        )
    if count == 0:
        raise UserError(f"--on: a machine needs at least one card. Type --on {key}.")
    return Rental(CARDS[key], count)

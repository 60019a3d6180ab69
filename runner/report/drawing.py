"""What the charts share: one look, one size, and the way from a figure into the page."""

import base64
import io
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, FAINT = "#1c2430", "#5d6877", "#b9c0ca"
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, so any alphabet works.
    "svg.hashsalt": "report",  # The same runs give the same bytes.
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff3",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "hatch.color": "#dfe3e9",
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    image: str
    """A data URI. As an image, an SVG shares no ids with the others and can run nothing."""


@contextmanager
def chart_style() -> Iterator[None]:
    """Ours alone, whatever the user's matplotlibrc says."""
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_axes(height: float = 3.4) -> Axes:
    # Small, so that a phone shows the text near full size. Fixed margins halve the drawing time.
    figure = Figure(figsize=(5.2, height))
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.52 / height, top=1 - 0.1 / height)
    return figure.add_subplot()


def as_image(axes: Axes) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def score_ceiling(scores: Sequence[float]) -> float:
    """The worst score that a scale should reach, so that a diverged run flattens no others."""
    best, middle = min(scores), statistics.median(scores)
    reach = best + max(4 * (middle - best), 0.1 * abs(best))
    return max(score for score in scores if score <= reach)

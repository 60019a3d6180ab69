"""Draws the bundled sample `shapes.parquet`: python tools/make_shapes.py FILE."""

import io
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

ROWS, SIDE = 90, 96
COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"triangle": 3, "square": 4, "circle": 60}


def new_row(rng: random.Random) -> dict[str, object]:
    colour, shape = rng.choice(COLOURS), rng.choice(list(CORNERS))
    side = rng.choice(["left", "right"])
    x = rng.randint(20, 28) + (SIDE // 2 if side == "right" else 0)
    bounds = (x, rng.randint(22, SIDE - 22), rng.randint(14, 19))
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(picture).regular_polygon(bounds, CORNERS[shape], fill=colour)
    encoded = io.BytesIO()
    picture.save(encoded, "PNG", optimize=True)
    return {
        "image": {"bytes": encoded.getvalue(), "path": None},
        "question": "What is in the picture, and on which side?",
        "answer": f"{colour} {shape}, {side}",
    }


if __name__ == "__main__":
    rng = random.Random(0)
    pq.write_table(pa.Table.from_pylist([new_row(rng) for _ in range(ROWS)]), sys.argv[1])

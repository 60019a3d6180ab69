"""A small table of labelled support tickets."""

import csv
import random
from pathlib import Path

ANIMALS = {"fox": "red", "owl": "blue", "cat": "green and big"}


def write_tickets(name, rows, seed=0):
    rng = random.Random(seed)
    with Path(name).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "text", "category"])
        for n in range(rows):
            animal = list(ANIMALS)[n % 3]
            words = " ".join(rng.choices(["the", "old", "runs", "sees"], k=4))
            table.writerow([f"{n:03}", f"{words} {animal}", ANIMALS[animal]])


def table(name):
    return list(csv.DictReader(Path(name).read_text().splitlines(keepends=True)))

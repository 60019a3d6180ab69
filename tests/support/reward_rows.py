"""Prompts and reward functions, and the overrides that train GRPO on them."""

from support import tiny

CODE = """
import json, pathlib, random

def spaces(answer, row):
    return answer.count(" ") + sum(map(ord, answer)) % 7 / 70

def reward(answer, row):
    return spaces(answer, row) + random.random() / 100

def noted(answer, row):
    with open("calls.jsonl", "a") as file:
        print(json.dumps([row["n"], len(answer), spaces(answer, row)]), file=file)
    return len(answer)

def flat(answer, row):
    return 0.1

def flaky(answer, row):
    flag = pathlib.Path("broken")
    if flag.exists() and row["n"] == int(flag.read_text().split()[0]):
        return eval(flag.read_text().split()[1])
    return spaces(answer, row)
"""
PROMPTS = [{"prompt": f"{row['prompt']} {n}", "n": n} for n, row in enumerate(tiny.CONVERSATIONS)]


def grpo(*rewards):
    entries = ",".join(each if "{" in each else f"{{_target_:own.{each}}}" for each in rewards)
    shape = ["objective.samples=4", "objective.max_new_tokens=5", "merge=false"]
    return ["objective=grpo", "data.train=prompts.jsonl", f"objective.rewards=[{entries}]", *shape]

"""Builds chat messages, and finds the answers that a template trains."""

PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "seek", "description": "Looks", "parameters": PLACE}}
]


def user(content):
    return {"role": "user", "content": content}


def says(content, reasoning=None):
    return {"role": "assistant", "content": content} | (
        {"reasoning_content": reasoning} if reasoning else {}
    )


def calls(place, reasoning=None):
    function = {"name": "seek", "arguments": {"place": place}}
    call = {"id": "call12345", "type": "function", "function": function}
    return says("", reasoning) | {"tool_calls": [call]}


def result(content):
    return {"role": "tool", "content": content, "name": "seek", "tool_call_id": "call12345"}


def trained_answers(rows):
    """For each run of trained tokens: the ids before it, and its own."""
    for row in rows:
        ids, on = row["input_ids"], [False, *(label >= 0 for label in row["labels"]), False]
        edges = [n for n in range(len(ids) + 1) if on[n] != on[n + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield ids[:start], ids[start:end]

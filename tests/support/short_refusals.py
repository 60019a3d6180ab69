"""Checks that a command refused its input with a short message."""


def refusal(answer):
    """Returns the command's stderr, after checking for exit status 2 and a short message."""
    assert (answer.status, len(answer.err) < 1000) == (2, True), answer.err[:2000]
    return answer.err

"""An interactive chat with a model, whether it runs here or behind an endpoint."""

from collections.abc import Callable, Sequence

from runner.data.files.images import Image
from runner.data.rows.row import Message, Prompt, Tools
from runner.data.rows.row_images import with_given_images
from runner.generation.replies import Reply

Show = Callable[[str], None]
"""A function that receives a reply's text piece by piece."""


class Conversation:
    """An interactive chat with a model, which remembers the earlier turns."""

    def __init__(
        self,
        answer: Callable[[Prompt, Show | None], Reply],
        system: str | None,
        tools: Tools,
        images: Sequence[Image] = (),
    ) -> None:
        self._answer = answer
        self._system = system
        self._tools = tools
        self._images = images
        """The images that go before the text of the first message."""
        self._turns: list[Message] = []

    def forget(self) -> None:
        self._turns = []

    def say(self, text: str, show: Show | None = None) -> Reply:
        """Sends `text` as the user's next message, and returns the model's reply.

        If the previous reply called a tool, `text` is sent as that tool's result instead.
        """
        turn = {"role": "user", "content": text}
        if self._turns and (calls := self._turns[-1].get("tool_calls")):
            turn |= {"role": "tool", "name": calls[0]["function"]["name"]}
            if "id" in calls[0]:
                turn["tool_call_id"] = calls[0]["id"]
        prompt = with_given_images(Prompt([*self._turns, turn]), self._images)
        reply = self._answer(prompt.with_defaults(self._system, self._tools), show)
        self._turns += [turn, reply.as_message()]
        return reply

"""The one error that users see."""


class Refusal(Exception):
    """The run cannot go on. The message names the thing, the fact and the way out, and holds no secret."""

"""The error with which the decoding loop turns a model or a request down."""


class Refusal(Exception):
    """A reason to run the library's own loop. The message follows "because" in the summary."""


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)

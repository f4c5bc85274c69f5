"""How the decoding loop turns a model or a request down."""


class Refusal(Exception):
    """The library's own loop then runs. The message follows "because" in the summary."""


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)

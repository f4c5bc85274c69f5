"""The error that graph-quant and its runtime raise."""


class GraphQuantError(RuntimeError):
    """An error that names what went wrong and the way out. Models and files are unchanged."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphQuantError(message)

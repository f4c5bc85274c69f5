"""The error that graph-quant raises."""


class GraphQuantError(RuntimeError):
    """Names what went wrong and the way out. The model and files are as they were."""


def first_line(error: BaseException) -> str:
    """A foreign error's gist, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

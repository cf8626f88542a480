"""The error of a task that cannot go on."""


class TaskError(Exception):
    """A file or an option cannot be used. The message is one line that names the cause."""


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"

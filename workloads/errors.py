"""The one error that users are meant to see."""


class InputError(Exception):
    """Bad usage or input. The message names the cause and the cure."""

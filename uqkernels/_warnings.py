"""The warning for a call that is legal and probably a mistake."""

import re
import sys
import warnings
from types import FrameType

import torch

_NOT_THE_USER = ("uqkernels", "torch", "contextlib")
_NUMBER = re.compile(r"[-−+]?\d[\d.,]*(e[-+]?\d+)?")
# Python's own record is cleared whenever any library enters `warnings.catch_warnings`.
_shown: set[tuple[str, int, str]] = set()


class UsageWarning(UserWarning):
    """A call is legal, and is probably a mistake. The message shows the fix.

    Each is shown once for each line of yours that causes it. Python's filters silence it or make it an error.

    Example:
        >>> import warnings
        >>> import uqkernels as uq
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", uq.UsageWarning)
        ...     warnings.filters[0][0]
        'error'
    """


def warn(message: str) -> None:
    """Raises a `UsageWarning` at the user's line, once for each line. Silent while Dynamo traces.

    Messages that differ only in their numbers count as one.
    """
    if torch.compiler.is_dynamo_compiling():
        return
    frame, level = _users_frame()
    if _is_shown_once(message):
        place = (frame.f_code.co_filename, frame.f_lineno, _NUMBER.sub("", message))
        if place in _shown:
            return
        _shown.add(place)
    warnings.warn(message, UsageWarning, stacklevel=level)


def _users_frame() -> tuple[FrameType, int]:
    """The nearest frame outside this package and torch, and its `stacklevel` as seen from `warn`."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not _is_users(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def _is_users(frame: FrameType) -> bool:
    code = frame.f_code
    # The code that torch.fx generates, and a tensor subclass passing a call on.
    if code.co_filename.startswith("<eval_with_key>") or code.co_name == "__torch_function__":
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USER


def _is_shown_once(message: str) -> bool:
    """False if a filter asks for something else, as `-W error` and `pytest.warns` do."""
    for action, text, category, module, _ in warnings.filters:
        if issubclass(UsageWarning, category) and module is None and (text is None or text.match(message)):
            return action in ("default", "module", "once")
    return True

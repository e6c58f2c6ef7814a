"""What the Trainer raises and warns when it cannot compile a step."""


class UnsupportedError(RuntimeError):
    """The step cannot be compiled faithfully. The message lists every cause."""


class FallbackWarning(UserWarning):
    """A step could not be compiled, and runs in eager PyTorch."""

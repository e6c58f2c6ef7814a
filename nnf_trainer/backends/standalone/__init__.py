"""A training step as a C library: the CPU back end's source, on one thread and with no calls into torch."""

from .library import write_library

__all__ = ["write_library"]

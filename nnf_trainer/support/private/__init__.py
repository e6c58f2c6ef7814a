"""Every private name of torch that we use. A new torch may drop any of them, so they are all kept here.

A name that is gone does not stop the import. It is listed in `lookup.MISSING`, and steps then run eagerly.
"""

from . import autograd, dispatch, distributed, engine, interception, objects
from .lookup import complaint

__all__ = ["autograd", "complaint", "dispatch", "distributed", "engine", "interception", "objects"]

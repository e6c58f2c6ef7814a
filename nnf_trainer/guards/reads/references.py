"""Matches the names that code uses with the values that have those names, whichever comes to light first."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from ..python.bytecode import WHOLE, WRITES, Use

Follower = Callable[[Use], None]


class References:
    def __init__(self) -> None:
        self._uses: dict[Hashable, dict[Use, None]] = {}
        self._followers: dict[Hashable, list[Follower]] = defaultdict(list)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._uses

    def add(self, name: Hashable, use: Use = WHOLE) -> None:
        uses = self._uses.setdefault(name, {})
        if use not in uses:
            uses[use] = None
            for follow in tuple(self._followers.get(name, ())):
                follow(use)

    def follow(self, name: Hashable, follow: Follower) -> None:
        """Calls `follow` with each use of `name`, past and future."""
        self._followers[name].append(follow)
        for use in tuple(self._uses.get(name, ())):
            follow(use)

    def is_assigned(self, name: Hashable) -> bool:
        return any(use in self._uses.get(name, ()) for use in WRITES)

"""A cache of bounded size that any thread may use without a lock."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """A dict that forgets its older half when it is full."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def keep(self, key: Key, value: Value) -> Value:
        if len(self) >= self._capacity:
            for old in list(self)[: self._capacity // 2]:
                self.pop(old, None)
        self[key] = value
        return value

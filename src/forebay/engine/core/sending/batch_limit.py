"""How many items a call may carry, once batches have proved too large for the destination."""

from __future__ import annotations


class BatchLimit:
    """Halves when a batch is too large, and grows back by a tenth every ten batches. It needs the lock."""

    def __init__(self, batch_size: int) -> None:
        self.items = self._batch_size = batch_size
        self._fitted = self._costly = 0

    def too_large(self, count: int) -> None:
        self.items, self._fitted = min(self.items, (count + 1) // 2), 0

    def cost_letters(self, count: int) -> None:
        """A batch that could not be split has become dead letters. If that recurs, the limit grows slowly."""
        self._costly += (count + 1) // 2 < self.items
        self.too_large(count)

    def restore(self, items: int) -> None:
        """One item was at fault after all, and not the size of its batch."""
        self.items = max(self.items, items)

    def fitted(self, count: int) -> None:
        if self.items <= count < self._batch_size:
            self._fitted += 1
            if self._fitted % 10 ** min(max(self._costly, 1), 4) == 0:
                self.items = min(self.items + 1 + self.items // 10, self._batch_size)
        elif count == self._batch_size:
            self._costly = 0

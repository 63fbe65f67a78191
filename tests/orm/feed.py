"""A random change feed for the tables `orders` and `parts`, and what applying it one row at a time leaves."""

from forebay.sinks import Tables

UPSERT = {"key": "id", "on_conflict": "update"}


def mirror(shop):
    """Its items are lists of `(table, row)` pairs. `qty` is a sum, so a repeated item would show."""
    tables = {
        "orders": shop.table("orders", **UPSERT, newer="version", delete="deleted"),
        "parts": shop.table("parts", **UPSERT, add="qty", delete="deleted"),
    }
    return shop.keep(Tables(tables, list, name="mirror"))


class Model:
    """Makes items that the foreign key allows, and applies each as it is made."""

    def __init__(self, random, *, cascades, first_id=0):
        self.random, self.cascades = random, cascades
        self.order_ids, self.part_ids = range(first_id, first_id + 5), range(first_id, first_id + 12)
        self.orders, self.parts = {}, {}

    def rows(self):
        return tuple(
            [tuple(table[id].values()) for id in sorted(table)] for table in (self.orders, self.parts)
        )

    def next_item(self):
        changes = [self._put_order] * 3 + [self._put_part] * 5 + [self._delete_order, self._delete_part]
        return [pair for _ in range(self.random.randrange(4)) for pair in self.random.choice(changes)()]

    def next_careless_item(self):
        """One change, which may break the foreign key. Gives the item, and whether it does."""
        order, part = self.random.choice(self.order_ids), self.random.choice(self.part_ids)
        has_parts = any(each["order_id"] == order for each in self.parts.values())
        choice = self.random.randrange(5)
        if choice == 0 and order not in self.orders:
            return [("parts", {"id": part, "order_id": str(order), "qty": 1})], True
        if choice == 1 and has_parts and not self.cascades:
            return [("orders", {"id": order, "version": 9, "deleted": True})], True
        return self.next_item(), False

    def _order(self):
        """A change to an order, and whether it is new enough to apply."""
        row = {"id": self.random.choice(self.order_ids), "version": self.random.randrange(6)}
        return row, row["id"] not in self.orders or row["version"] >= self.orders[row["id"]]["version"]

    def _put_order(self):
        row, applies = self._order()
        row |= {"state": self.random.choice("abc")} if self.random.random() < 0.6 else {}
        if applies:
            self.orders.setdefault(row["id"], dict.fromkeys(["id", "state", "version"])).update(row)
        yield "orders", row

    def _delete_order(self):
        row, applies = self._order()
        if applies:
            for id in [id for id, part in self.parts.items() if part["order_id"] == row["id"]]:
                del self.parts[id]
                if not self.cascades:
                    yield "parts", {"id": id, "deleted": True}
            self.orders.pop(row["id"], None)
        yield "orders", row | {"deleted": True}

    def _put_part(self):
        if not self.orders:
            return
        row = {"id": self.random.choice(self.part_ids), "qty": self.random.randrange(1, 9)}
        if row["id"] not in self.parts or self.random.random() < 0.5:
            row["order_id"] = self.random.choice(sorted(self.orders))
        part = self.parts.setdefault(row["id"], {"id": row["id"], "order_id": None, "qty": 0})
        part |= row | {"qty": part["qty"] + row["qty"]}
        yield "parts", row

    def _delete_part(self):
        id = self.random.choice(self.part_ids)
        self.parts.pop(id, None)
        yield "parts", {"id": id, "deleted": True}

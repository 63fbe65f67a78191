"""`Transaction` and `DjangoTransaction` behind one face, so that one function serves every library."""

from forebay.sinks import Transaction
from tests import needs


class Lent:
    """The connection that `write` is given. `run` gives the number of rows that a statement changed."""

    def __init__(self, shop, connection):
        self.library, self.vendor, self.connection = shop.library, shop.url.partition(":")[0], connection

    def run(self, statement, *values):
        if self.library in ("sync", "async"):
            for place in range(len(values)):
                statement = statement.replace("?", f":v{place}", 1)
            parameters = {f"v{place}": value for place, value in enumerate(values)}
            return self.connection.execute(needs.module("sqlalchemy").text(statement), parameters).rowcount
        if self.library == "django" or self.vendor != "sqlite":
            statement = statement.replace("?", "%s")
        cursor = self.connection.cursor()
        cursor.execute(statement, values)
        return cursor.rowcount

    def insert(self, events):
        for event in events:
            self.run("INSERT INTO events (id, tenant) VALUES (?, ?)", event["id"], event["tenant"])


def transaction(shop, body=Lent.insert, name="billing", **options):
    """A sink that calls `body(lent, items)`. Its attribute `calls` lists the items of each call."""
    calls = []

    def write(connection, items):
        calls.append(list(items))
        return body(Lent(shop, connection), items)

    async def write_async(connection, items):
        await connection.run_sync(write, items)

    if shop.library == "django":
        connections = needs.module("django.db").connections
        kind = needs.module("forebay.integrations.django").DjangoTransaction
        sink = kind(lambda items: write(connections["default"], items), name=name)
    elif shop.library == "driver":
        sink = Transaction(shop.url, write, name=name, **options)
    else:
        sink = Transaction(shop.engine, write_async if shop.library == "async" else write, name=name)
    sink.calls = calls
    return shop.keep(sink)

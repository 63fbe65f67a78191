"""When a `flush` is done, how long `close` waits, and what becomes of the items that are left."""

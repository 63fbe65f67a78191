"""What the SQL sinks share. A batch passes through these modules in order:

- `sink` takes it from the batcher, and borrows a connection. `target` holds the sink's options,
  and `table_sink` what the ORM sinks have too.
- `session` runs the transaction, and records the batch in the `ledger`.
- `layout` matches the rows' keys to the `table`'s columns, once `creating` has added any that are missing.
- `row_writer` chooses the `statements`. `upserts` first merges and sorts rows by their `keys`.
- A `backend` converts the `values` and sends them. There is one for each database, in that database's folder.
"""

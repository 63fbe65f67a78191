"""The sinks that write in one transaction with the ledger, through a driver or an ORM.

Three parts meet in each batch, and each can be changed without the others:

| part | knows | does not know |
|---|---|---|
| a `session.Session` | the transaction, its order of locking, and the `ledger` | any table |
| a `writer.BatchWriter` | what to write in that transaction | the ledger |
| a `backend.Backend`, opened by a `connector.Connector` | a driver or an ORM | what is written |

`sink.SQLSink` keeps a pool of sessions, and is what a batcher sees. There are two families of it.

**A sink for one table** (`table_sink`) has a `table_writer`, and the options in `target`. The upsert rule is
in `upserts`, which also merges and sorts rows by their `keys`. The writers in `driver` read the `table`'s
definition, extend it (`creating`), match rows to it (`layout`) and build SQL. The writers in `orm` take the
columns from a model, and use the ORM's queries.

**A named sink** (`named`) keeps its records under `name=`. `tables` has a table writer for each of its
sinks, and sends their rows in the `order` that foreign keys need. `function` runs the user's own function on
a `loan` of the connection, and checks what that did to the transaction. If a connector `is_async`, mix in
`sink.AsyncSQLSink`, as `AsyncSQLAlchemy` does.

docs/internals/architecture.md says how to support another database or type of column.
"""

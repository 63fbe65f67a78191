"""What `SQLite`, `Postgres` and `MySQL` share: they read the table's definition, and build their own SQL."""

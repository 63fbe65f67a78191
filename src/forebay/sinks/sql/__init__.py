"""What the SQL sinks are made of. `sink` lends each batch a `session`, which writes it and the `ledger`."""

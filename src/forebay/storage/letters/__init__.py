"""The dead-letter store, which is one SQLite file. Start at `store`."""

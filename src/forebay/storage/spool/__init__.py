"""The spool: items on disk until they are settled. Start at `spool`."""

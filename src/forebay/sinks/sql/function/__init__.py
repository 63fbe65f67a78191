"""The sinks that run the user's own function in the ledger's transaction."""

from forebay.sinks.sql.function.sink import Transaction

__all__ = ["Transaction"]

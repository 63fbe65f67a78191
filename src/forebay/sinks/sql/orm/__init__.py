"""What `SQLAlchemy` and `DjangoModel` share: the ledger, upserts and the checks on values."""

"""What `SQLAlchemy` and `DjangoModel` share: they take a table's columns from a model, and build no SQL."""

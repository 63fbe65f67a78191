"""What `dir=` adds to a batcher. Only this package does the spool's I/O, and never under the lock."""

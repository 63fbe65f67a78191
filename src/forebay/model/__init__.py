"""Plain values: options, figures, batches, parcels and dead letters. Nothing here waits or does I/O."""

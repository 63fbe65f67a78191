"""What becomes of a batch in flight: the failure rule (`lane`), backoff, and the limits on calls."""

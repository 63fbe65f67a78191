"""Whether an item is accepted, and when producers may skip the lock."""

"""Each worker's next job, and what its result changes."""

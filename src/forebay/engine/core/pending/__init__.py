"""Where each pending item is, the counters, the life cycle, and who is waiting. `state` holds them all."""

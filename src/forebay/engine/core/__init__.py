"""A batcher's state, and every decision about it. Only this package changes the state.

Nothing here does I/O, starts a thread, reads a clock, takes a lock, waits or calls users' code. The caller
holds the lock, and passes the time as `now`. There are two side effects, and neither can block: waking a
waiter, and appending to the spool's mapped memory.

The rest of the engine asks for five kinds of thing:

    offer an item      admission.offer
    take the next job  scheduler.next_job
    report a result    results.sent, results.stored, results.opened, replay.loaded
    begin closing      closing.begin, closing.give_up
    read the figures   figures.stats
"""

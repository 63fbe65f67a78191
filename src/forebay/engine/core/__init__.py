"""A batcher's state, and every decision about it. Only this package changes the state.

Nothing here does I/O, starts a thread, reads a clock, takes a lock, waits or calls users' code. The caller
holds the lock, and passes the time as `now`. There are two side effects, and neither can block: waking a
waiter, and appending to the spool's mapped memory.

Each folder imports only from those below it. The rest of the engine asks for five kinds of thing:

    figures.py        read the figures    figures.stats
    draining/         begin closing       closing.begin, closing.give_up
    scheduling/       take the next job   scheduler.next_job
                      report a result     results.sent, results.stored, results.opened, replay.loaded
    intake/           offer an item       admission.offer
    pending/          where each item is
    sending/          the failure rule, backoff, and the limits on calls
    pending_batch.py  a batch, as all of these hold it
"""

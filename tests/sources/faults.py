"""100,000 messages through two `forebay pipe` workers into PostgreSQL, with faults in mid-flow."""

from contextlib import ExitStack
from uuid import uuid4

from tests.servers.postgres import PostgresServer
from tests.servers.process import wait_until
from tests.sources.brokers import numbered
from tests.sources.workers import finish, handles_sigterm, piping

MESSAGES = 100_000

# However fast the machine, a COMMIT of rows past the gate waits until the next fault has struck. So each
# fault finds the workers with messages in hand, and a killed worker's COMMIT goes through after its death:
# those messages are in the table, and are delivered again.
SCHEMA = """
CREATE TABLE events (n int);
CREATE TABLE gate AS SELECT 0 AS below;
CREATE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    WHILE NEW.n >= (SELECT below FROM gate) LOOP PERFORM pg_sleep(0.02); END LOOP;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON events INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.n % 101 = 0) EXECUTE FUNCTION wait_at_gate();
"""
COMMITTING = "SELECT application_name FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


def survive(stream, log, broker_fault):
    stream.publish(numbered(range(MESSAGES)))
    with PostgresServer() as postgres, ExitStack() as stack:
        postgres.sql(SCHEMA)
        workers = {}

        def start_worker():
            name = uuid4().hex
            urls = f"{stream.url}?lease=2", f"{postgres.url}&application_name={name}"
            flags = "--table", "events", "--group", "workers", "--capacity", 2000
            workers[name] = stack.enter_context(piping(*urls, *flags, log=log))

        def kill_worker():
            workers.pop(wait_for(COMMITTING)[0][0]).kill()
            start_worker()

        def wait_for(query):
            def answer():
                assert all(worker.poll() is None for worker in workers.values()), log.read_text()
                return postgres.sql(query)

            return wait_until(answer, query, 60)

        start_worker()
        start_worker()
        for number, fault in enumerate([kill_worker, broker_fault, postgres.restart, kill_worker], 1):
            gate = MESSAGES * number // 5
            postgres.sql("UPDATE gate SET below = %s", [gate])
            wait_for(f"SELECT 1 FROM events HAVING count(*) > {gate - 15_000}")
            wait_for(COMMITTING)
            fault()
        postgres.sql("UPDATE gate SET below = %s", [MESSAGES])
        wait_for(f"SELECT 1 FROM events HAVING count(*) >= {MESSAGES}")
        wait_until(lambda: not stream.unacknowledged(), "the last acknowledgement")
        wait_until(lambda: all(map(handles_sigterm, workers.values())), "the last worker to start")
        assert [finish(worker)[0] for worker in workers.values()] == [0, 0], log.read_text()
        found = postgres.sql("SELECT count(*), count(DISTINCT n), min(n), max(n) FROM events")
        assert found == [(MESSAGES, MESSAGES, 0, MESSAGES - 1)]

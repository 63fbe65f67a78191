"""PostgreSQL, and PgBouncer in front of it."""

import signal

from tests import needs
from tests.servers.process import Server


class PostgresServer(Server):
    """The superuser `postgres` is trusted; any other role must give its password."""

    user = "postgres"
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave

    def __init__(self, *, fsync=False, zone="UTC"):
        super().__init__()
        self.psycopg = needs.module("psycopg")
        self.fsync, self.zone = fsync, zone

    @property
    def url(self):
        return self.url_for()

    def url_for(self, user="postgres", *, port=None):
        """`user` may be `name:password`. TLS is off, so that a relay can read the traffic."""
        return f"postgresql://{user}@{self.host}:{port or self.port}/postgres?sslmode=disable"

    def prepare(self):
        self.run(needs.program("initdb"), "-D", "data", "-U", "postgres", "-E", "UTF8", "--locale=C", "-N")
        (self.folder / "data/pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def command(self):
        place = ["-D", "data", "-h", self.host, "-p", self.port, "-k", ""]
        settings = ["-c", f"fsync={self.fsync}", "-c", f"timezone={self.zone}"]
        return [needs.program("postgres"), *place, *settings]

    def ready(self):
        try:
            return self.sql("SELECT 1")
        except self.psycopg.OperationalError:
            return False

    def kill(self):
        self._end(signal.SIGQUIT)  # as abrupt as SIGKILL, but leaves no children or shared memory behind

    def connect(self):
        return self.psycopg.connect(self.url, autocommit=True, connect_timeout=10)

    def sql(self, statement, parameters=None):
        """Run a statement on a new connection, and give its rows."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []


class PgBouncer(Server):
    """Transaction pooling over two server connections, used in turn."""

    user = "postgres"

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres
        self.url = postgres.url_for(port=self.port)

    def prepare(self):
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={self.postgres.host} port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {self.host}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )

    def command(self):
        return [needs.program("pgbouncer"), "pgbouncer.ini"]

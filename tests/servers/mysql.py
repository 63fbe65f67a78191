"""MariaDB."""

from tests import needs
from tests.servers.process import Server


class MariaDBServer(Server):
    """Has the database `test`, and `root` with no password."""

    user = "mysql"

    def __init__(self, *options, zone="UTC"):
        super().__init__()
        self.pymysql = needs.module("pymysql")
        self.options, self.zone = options, zone

    @property
    def url(self):
        return self.url_for()

    def url_for(self, user="root", *, port=None):
        """`user` may be `name:password`."""
        return f"mysql://{user}@{self.host}:{port or self.port}/test"

    def _settings(self):
        # As it starts, it deletes every temporary table in its tmpdir, even another server's.
        place = f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"
        return ["--no-defaults", *place, "--innodb-log-file-size=16M"]

    def prepare(self):
        self.run(
            needs.program("mariadb-install-db"),
            *self._settings(),
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
            "--skip-name-resolve",
        )
        (self.folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS test;\n")

    def command(self):
        return [
            needs.program("env"),
            f"TZ={self.zone}",
            needs.program("mariadbd"),
            *self._settings(),
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            f"--init-file={self.folder}/init.sql",
            "--character-set-server=utf8mb4",
            "--skip-name-resolve",
            "--innodb-flush-log-at-trx-commit=2",
            *self.options,
        ]

    def ready(self):
        try:
            return super().ready() and self.sql("SELECT 1")
        except self.pymysql.OperationalError:
            return False

    def connect(self):
        return self.pymysql.connect(
            host=self.host, port=self.port, user="root", database="test", autocommit=True, ssl_disabled=True
        )

    def sql(self, statement, parameters=None):
        """Run a statement on a new connection, and give its rows."""
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())

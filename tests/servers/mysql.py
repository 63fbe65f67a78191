"""MariaDB, and Oracle's MySQL from the repository's .tools/mysql, where `make test-mysql` installs it."""

import platform
import shutil
import tempfile
from pathlib import Path

from tests import needs
from tests.servers.process import Server

INSTALLED = Path(__file__).parents[2] / ".tools/mysql"


class MySQLFamilyServer(Server):
    """Has the database `test`, and `root` with no password. A subclass gives `program` and `prepare`."""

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

    def program(self):
        """The command that runs the server on its data folder."""
        raise NotImplementedError

    def places(self):
        # A server that starts deletes every temporary table in its tmpdir, even another server's.
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]

    def command(self):
        return [
            needs.program("env"),
            f"TZ={self.zone}",
            *self.program(),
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


class MariaDBServer(MySQLFamilyServer):
    user = "mysql"

    def program(self, name="mariadbd"):
        return [needs.program(name), *self.places(), "--innodb-log-file-size=16M"]

    def prepare(self):
        self.run(
            *self.program("mariadb-install-db"),
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
            "--skip-name-resolve",
        )
        (self.folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS test;\n")


class MySQLServer(MySQLFamilyServer):
    """The build for x86-64, which is the only one on conda-forge. Other processors emulate it."""

    def program(self):
        if not INSTALLED.is_dir():
            needs.missing("MySQL")
        emulator = []
        if platform.machine() != "x86_64":
            libraries = INSTALLED / "x86_64-conda-linux-gnu/sysroot"
            emulator = [needs.program("qemu-x86_64-static"), "-cpu", "max", "-L", libraries]
        return [
            *emulator,
            INSTALLED / "bin/mysqld",
            *self.places(),
            "--user=root",  # allows root to run the server, and is ignored for other users
            "--mysqlx=OFF",
            "--auto-generate-certs=OFF",  # no TLS, so that a relay can see a COMMIT
            "--collation-server=utf8mb4_0900_ai_ci",  # the default of Oracle's own builds
            "--character-set-server=utf8mb4",
            "--innodb-redo-log-capacity=16M",
            "--innodb-doublewrite=OFF",
            "--performance-schema=OFF",
            "--sync-binlog=0",
        ]

    def prepare(self):
        # Initialising takes half a minute under emulation, so its result is kept.
        kept, data = INSTALLED / "initialised", self.folder / "data"
        if kept.is_dir():
            shutil.copytree(kept, data)
        else:
            self.run(*self.program(), "--initialize-insecure")
            with tempfile.TemporaryDirectory(dir=INSTALLED) as scratch:
                Path(shutil.copytree(data, f"{scratch}/data")).rename(kept)
        (self.folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS test;\n"
            f"CREATE USER IF NOT EXISTS root@'{self.host}';\n"
            f"GRANT ALL ON *.* TO root@'{self.host}' WITH GRANT OPTION;\n"
        )

import gc
import os
import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.servers.mysql import MariaDBServer, MySQLServer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A forked child must not collect a gRPC or Kafka client that an earlier test has left: its destructor waits
# for threads that the child does not have.
os.register_at_fork(before=gc.disable, after_in_parent=gc.enable)

# A shell's background job ignores SIGINT, and nohup SIGHUP. The programs that tests start would inherit that.
for number, default in [(signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)]:
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, default)


def pytest_addoption(parser):
    parser.addoption("--mysql", action="store_true", help="run only MariaDB's tests, on Oracle's MySQL")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if not config.getoption("--mysql"):
            return not item.get_closest_marker("mysql_only")
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
        # Fixtures such as `db` and `orm` ask for their server only when they run, by a parameter's name.
        named = any(isinstance(value, str) and value.endswith("mariadb") for value in parameters)
        return (named or "mysql_family" in item.fixturenames) and not item.get_closest_marker("mariadb_only")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_terminal_summary(terminalreporter):
    """Says once for each reason, such as a missing program, how many tests were skipped."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"{count:4} skipped: {reason}", yellow=True)


@pytest.fixture(scope="session")
def mysql_family(pytestconfig):
    """The class of the server behind the `mariadb` fixtures."""
    return MySQLServer if pytestconfig.getoption("--mysql") else MariaDBServer


@pytest.fixture(autouse=True)
def forebay_home(tmp_path_factory, monkeypatch):
    """Keeps each test's dead letters out of the user's state folder, in subprocesses too."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FOREBAY_HOME", str(home))
    return home


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """Keeps requests to loopback servers away from a proxy that this machine names."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

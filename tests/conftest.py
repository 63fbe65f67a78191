import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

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

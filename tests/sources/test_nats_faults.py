import pytest

from tests.servers.nats import NATSCluster
from tests.sources.brokers import InNATS
from tests.sources.faults import survive


@pytest.mark.slow
def test_exactly_once_as_a_worker_the_streams_leader_and_the_database_die(tmp_path):
    with NATSCluster(3) as cluster:
        stream = InNATS(cluster, num_replicas=3)

        def kill_leader():
            leader = stream.jetstream(lambda js: js.stream_info(stream.name)).cluster.leader
            cluster.nodes[int(leader.removeprefix("node"))].kill()

        survive(stream, tmp_path / "workers.log", kill_leader)

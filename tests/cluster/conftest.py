import os
import socket
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import pytest

from fastcloze.engine.cluster.connect import NO_TPU, loopback_only
from tests.support.helpers import wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real two-node Ray on loopback, whose nodes each have their own cache."""
    with loopback_only():
        from ray.cluster_utils import Cluster

        ours = os.environ["FASTCLOZE_CACHE"]
        node = {"num_cpus": 1, "num_gpus": 0, "resources": NO_TPU, "node_ip_address": "127.0.0.1"}
        nodes = Cluster(shutdown_at_exit=True)
        for number in range(2):
            os.environ["FASTCLOZE_CACHE"] = str(tmp_path_factory.mktemp(f"node{number}-"))
            nodes.add_node(include_dashboard=False, object_store_memory=100 << 20, **node)
        env = os.environ | {"FASTCLOZE_CACHE": ours}  # With this cluster's token.
    yield SimpleNamespace(option=f"--ray-address={nodes.address}", env=env)
    nodes.shutdown()


@pytest.fixture(scope="module")
def bucket():
    """A bucket on moto's S3 server, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def created():
        request = urllib.request.Request(f"http://127.0.0.1:{port}/study", method="PUT")
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except OSError:
            return False

    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(created)
                yield "s3://study"
            finally:
                server.kill()

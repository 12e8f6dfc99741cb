"""Several devices, and several hosts, give what one device does."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import bmxjax as bmx

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("sharded.py")
# Gloo listens at whatever address the host's name has.
on_loopback = pytest.mark.skipif(
    not socket.gethostbyname(socket.gethostname()).startswith("127."),
    reason="The processes would listen beyond loopback.",
)


def test_three_devices(run_program):
    assert "agreed" in run_program(PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")


@on_loopback
@pytest.mark.exhaustive
def test_two_hosts_with_two_devices_each(run_program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(host):
        return run_program(PROGRAM, port, host, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")

    with ThreadPoolExecutor(2) as pool:
        assert all("agreed" in output for output in pool.map(run, (0, 1)))


@on_loopback
def test_the_example_of_two_processes(run_program):
    lines = run_program(Path(__file__).parents[2] / "examples" / "two_processes.py").splitlines()
    reports = [line.split(": ")[1] for line in lines if line.startswith("Process")]
    assert reports == [reports[0]] * 2
    assert float(reports[0].split()[2]) == pytest.approx(1.2, abs=0.02)


def test_what_needs_every_row_at_once_refuses_shards():
    mesh, x = jax.make_mesh((1,), ("devices",)), np.arange(3.0)
    with pytest.raises(ValueError, match="covariance"):
        bmx.Data(x, x, covariance=np.eye(3)).shard(mesh)
    host_function = bmx.Average({"box": bmx.Model.from_numpy(lambda x, p: x)})
    with pytest.raises(ValueError, match="from_numpy needs all the rows"):
        bmx.fit(host_function, bmx.Data(x, x, 1.0).shard(mesh))
    with pytest.raises(ValueError, match="already sharded"):
        bmx.fit(host_function, bmx.Data(x, x, 1.0).shard(mesh), mesh=mesh)


def test_an_ambient_mesh_is_refused_with_a_remedy():
    mesh, data = jax.make_mesh((1,), ("devices",)), bmx.Data([1.0], [1.0])
    with jax.set_mesh(mesh):
        with pytest.raises(ValueError, match=r"set_mesh\(None\)"):
            data.shard(mesh)
        with jax.set_mesh(None):
            assert len(data.shard(mesh)) == 1

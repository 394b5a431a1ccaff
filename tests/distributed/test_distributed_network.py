"""Where the store and Gloo listen. Other machines and Windows are mocked, and sockets stay on loopback."""

import os
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch.distributed as torch_dist

import amp.distributed as dist
from amp.cli import main
from amp.distributed import store, torch_engine
from amp.distributed.environment import Address
from amp.distributed.launcher import layout, variables


@pytest.fixture
def hosts(monkeypatch):
    """Make this machine `node0`, with 10.0.0.1 on eth1, and return its hosts file, which is Debian's."""
    names = {"node0": "127.0.1.1", "localhost": "127.0.0.1"}
    monkeypatch.setattr(socket, "gethostname", lambda: "node0")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: names.get(name, name))
    held = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "10.0.0.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in held.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "socket", mock.MagicMock())
    socket.socket.return_value.__enter__.return_value.getsockname.return_value = ("10.0.0.1", 9)
    with mock.patch.dict(os.environ):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        yield names


@pytest.mark.parametrize(
    ("master", "bound"),
    [("node0", ""), ("10.0.0.1", "10.0.0.1"), ("localhost", "localhost"), ("127.0.1.1", "127.0.1.1")],
)
def test_the_store_listens_everywhere_only_if_its_name_is_loopback_here(hosts, monkeypatch, master, bound):
    monkeypatch.setattr(socket, "create_server", mock.MagicMock())
    monkeypatch.setattr(torch_dist, "TCPStore", mock.Mock())
    store.host(Address(master, 6170), 1)
    assert socket.create_server.call_args.args == ((bound, 6170),)


@pytest.mark.parametrize(
    ("own", "theirs", "interface"),
    [("127.0.1.1", "10.0.0.1", "eth1"), ("127.0.1.1", "127.0.1.1", "lo"), ("10.0.0.1", "10.0.0.1", None)],
    ids=["two-machines", "one-machine", "the-name-is-reachable"],
)
def test_gloo_listens_where_the_other_node_finds_the_master(hosts, own, theirs, interface):
    hosts["node0"] = own
    node = layout.plan_node({"xpus": "0"}, nnodes=2, node_rank=0)
    nodes = [node.describe("h") | {"master": each} for each in (own, theirs)]
    assert variables.for_workers(node, nodes, Address("node0", 1))[0].get("GLOO_SOCKET_IFNAME") == interface

    meeting = torch_dist.HashStore()
    meeting.set("amp/master/1", f'["{theirs}", 1]')
    torch_engine._choose_interface(meeting, 0, 2, SimpleNamespace(master=Address("node0", 1)))
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def test_a_job_of_one_starts_with_what_pytorch_has_on_windows(monkeypatch):
    monkeypatch.setattr(store, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(torch_dist, "HashStore")
    monkeypatch.setattr(torch_dist, "TCPStore", mock.Mock(wraps=torch_dist.TCPStore))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert store.interface_variables(store.LOOPBACK) == {}
    try:
        assert dist.init_parallel_env("gloo").backend == "gloo"
        assert dist.all_gather(3) == [3]
    finally:
        dist.destroy_process_group()
    assert torch_dist.TCPStore.call_args.kwargs["use_libuv"] is False


def test_the_launcher_names_the_way_out_on_windows(monkeypatch, capsys):
    monkeypatch.setattr(sys.modules["amp.cli.commands.launch"], "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(SystemExit, match="2"):
        main(["launch", __file__])
    assert "use amp.distributed.spawn" in capsys.readouterr().err

"""Fake ranks against two real ones, which talk over the loopback interface."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch

from pytest_flops import count, fake_mesh
from tests.engines.torch.distributed import gloo_rank
from tests.engines.torch.distributed.models import ROWS, WIDTH


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    store = tmp_path_factory.mktemp("gloo") / "store"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [sys.executable, "-m", gloo_rank.__name__, rank, str(store)]
            process = subprocess.Popen(
                command, cwd=pytestconfig.rootpath, env=env, stdout=subprocess.PIPE
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tensor", "sequence"])
def test_real_ranks_have_the_figures_of_fake_ones(ranks, name):
    with fake_mesh(2) as mesh:
        report = count(gloo_rank.BUILDERS[name](mesh), torch.randn(ROWS, WIDTH))
    for rank in ranks:
        assert rank[name]["traffic"] == [gloo_rank.traffic(report)] * 3
        assert rank[name]["memory"] == [gloo_rank.memory(report)] * 2


def test_real_experts_share_the_load_that_fake_ones_have_on_average(ranks):
    with fake_mesh(2) as mesh:
        report = count(gloo_rank.BUILDERS["experts"](mesh), torch.randn(ROWS, WIDTH))
    first, second = (rank["experts"]["traffic"] for rank in ranks)
    assert (first, second) == ([first[0]] * 3, [second[0]] * 3)
    assert first[0][0] + second[0][0] == 2 * report.matmul.total

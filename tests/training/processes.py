"""Child processes for the tests, forked from one server that has imported torch once."""

import faulthandler
import multiprocessing
import os
import subprocess
import sys

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["iofm_ext.training", "pytest", "torch._dynamo"])
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_HANG_SECONDS = 300


def run_alone(job, *arguments):
    """The exit code of `job(*arguments)` in a new process."""
    return _run([{}], job, arguments)[0]


def run_ranks(count, job, *arguments):
    """The exit codes of `count` processes, with the environment that torchrun would give them."""
    # The store is held here, as in torchrun: a port that is only found free may be taken meanwhile.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    ranks = [{**shared, **_LOOPBACK, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)]
    return _run(ranks, job, arguments)


def torchrun(*arguments):
    """Two processes under the real launcher."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--standalone", "--local-addr=127.0.0.1", *map(str, arguments)]
    environment = {**os.environ, **_LOOPBACK}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=_HANG_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return done


def _run(environments, job, arguments):
    children = [_CONTEXT.Process(target=_main, args=(e, job, arguments)) for e in environments]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(_HANG_SECONDS)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.is_alive():
                child.kill()


def _main(environment, job, arguments):
    faulthandler.enable()
    os.environ.update(environment)
    torch.set_num_threads(1)
    job(*arguments)

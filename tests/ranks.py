"""Runs a program as several real ranks, on loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
# Only a hang takes this long.
SECONDS = 240

PREAMBLE = """\
import os, sys, time
import numpy as np
import pullback as pb
from pullback import distributed, nn, optim
rank, size = distributed.rank(), distributed.size()
"""


def launcher():
    here = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which("mpiexec", path=here)
    if not (found and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs MPI: pip install mpi4py mpich")
    return found


def mpiexec(ranks, *arguments, cwd=None, **variables):
    """The finished job. Its `stdout` also holds what went to stderr."""
    command = [launcher(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, **LOOPBACK, "PYTHONPATH": os.pathsep.join(paths), **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # which the launcher passes on to its ranks
            pytest.fail(f"the job hung:\n{job.communicate()[0]}")
    return subprocess.CompletedProcess(command, job.returncode, output)


def run(code, ranks=2, **options):
    return mpiexec(ranks, "-c", PREAMBLE + textwrap.dedent(code), **options)


def passes(code, ranks=2, **options):
    """Runs code that asserts. Every rank must reach its end."""
    job = run(textwrap.dedent(code) + "\nos.write(1, b'reached the end')", ranks, **options)
    assert job.returncode == 0 and job.stdout.count("reached the end") == ranks, job.stdout
    return job.stdout

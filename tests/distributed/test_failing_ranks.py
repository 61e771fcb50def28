"""Whatever befalls one rank, the job ends and says why."""

import os
import subprocess
import sys

import pytest

from ranks import launcher, mpiexec, passes, run

KILL = "os.kill(os.getpid(), 9)"
FAILURES = {
    "raises": ("raise ValueError('bad row')", "rank 1 of 2 stops the job: it raised ValueError"),
    "interrupted": (
        "raise KeyboardInterrupt",
        "rank 1 of 2 stops the job: it raised KeyboardInterrupt",
    ),
    "returns early": ("sys.exit(0)", "rank 1: exiting"),
    "exits": ("sys.exit(3)", "rank 1: exiting"),
    "vanishes": ("os._exit(0)", "rank 1 of 2 died"),
    "is killed": (KILL, "rank 1 of 2 died"),
    "leaves a child": (f"{KILL} if os.fork() else time.sleep(999)", "rank 1 of 2 died"),
    "other shape": ("distributed.all_reduce(np.ones(3))", "rank 1: all_reduce of float64[3]"),
    "other call": ("distributed.barrier()", "rank 1: barrier"),
}


@pytest.mark.parametrize(
    "failure",
    [pytest.param(name, marks=[] if name == "raises" else pytest.mark.slow) for name in FAILURES],
)
def test_the_job_ends_with_a_message(failure):
    code, message = FAILURES[failure]
    job = run(f"""
        if rank == 1:
            {code}
        distributed.all_reduce(np.ones(2))
        print("went on")
    """)
    assert job.returncode != 0 and message in job.stdout and "went on" not in job.stdout, job.stdout


@pytest.mark.slow
@pytest.mark.parametrize("code", ["time.sleep(999)", "os.kill(os.getpid(), 19)"])
def test_a_rank_that_is_stuck_is_given_up(code):
    job = run(f"""
        distributed.joining.current("test").timeout = 0.5
        if rank == 1:
            {code}
        try:
            distributed.barrier()
        except pb.RankError as error:  # even if the program goes on, it cannot end well
            print(error)
    """)
    assert job.returncode != 0 and "rank 0 waited 0.5 s" in job.stdout, job.stdout


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pass", "from mpi4py import MPI"])
def test_a_rank_that_ends_before_the_import_is_given_up(first):
    code = f"{first}; import os; os.environ['PMI_RANK'] == '1' or __import__('pullback')"
    job = mpiexec(2, "-c", code, PULLBACK_TIMEOUT="1")
    assert job.returncode != 0 and "every_rank_has_imported" in job.stdout, job.stdout


@pytest.mark.slow
def test_a_rank_may_work_on_alone_at_the_end_and_use_mpi_itself():
    output = passes("""
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(1) == distributed.all_reduce(1).item() == 2
        distributed.joining.current("test").timeout = 0.1
        time.sleep(rank)
    """)
    assert output == "reached the end" * 2
    assert passes("from mpi4py import MPI; MPI.Finalize()") == output


@pytest.mark.slow
def test_the_children_of_a_rank_are_no_ranks():
    passes("""
        import subprocess, pytest
        if not os.fork():
            with pytest.raises(pb.RankError, match="forked"):
                distributed.barrier()
            sys.exit(10 + distributed.rank())
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 10 + rank
        code = "import pullback as pb; print(pb.ones(2).sum().item()); pb.distributed.rank()"
        child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert child.stdout == "2.0\\n" and "started by a rank" in child.stderr
        assert distributed.all_reduce(1).item() == 2
    """)


def as_rank(code, **variables):
    """One process, with the variables that a launcher of two would set."""
    env = {**os.environ, "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", **variables}
    code += "\nimport pullback as pb; print('imported'); print(pb.distributed.size())"
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_a_rank_never_trains_alone_by_mistake():
    missing = as_rank("import sys; sys.modules['mpi4py'] = None")
    assert missing.stdout == "imported\n" and 'pip install ".[mpi]"' in missing.stderr
    assert as_rank("", PULLBACK_MPI="0").stdout == "imported\n1\n"
    assert "PULLBACK_TIMEOUT is 'soon'" in as_rank("", PULLBACK_TIMEOUT="soon").stderr
    launcher()
    assert "2 ranks were started, but MPI finds one" in as_rank("").stderr

from pathlib import Path

import pytest

import pullback as pb
from examples import data_parallel
from ranks import mpiexec, run

EXAMPLE = Path(data_parallel.__file__)


@pytest.mark.slow
def test_a_job_that_lost_a_rank_resumes_with_the_same_bits(tmp_path):
    whole = mpiexec(2, EXAMPLE, "--checkpoint", "whole", cwd=tmp_path)
    assert whole.returncode == 0 and float(whole.stdout.split()[-1]) > 0.9, whole.stdout

    killed = run(
        f"""
        import runpy
        batches = pb.io.batches

        def until_killed(*args, **options):
            for number, batch in enumerate(batches(*args, **options)):
                if (rank, number) == (1, 120):
                    os.kill(os.getpid(), 9)
                yield batch

        pb.io.batches = until_killed
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
        """,
        cwd=tmp_path,
    )
    assert killed.returncode != 0 and "rank 1 of 2 died" in killed.stdout, killed.stdout

    resumed = mpiexec(2, EXAMPLE, cwd=tmp_path)
    assert resumed.returncode == 0 and resumed.stdout.startswith("resumed at step 100\n")
    expected, found = (pb.load(tmp_path / name) for name in ("whole", "data_parallel.safetensors"))
    assert all((found["model"][name] == value).all() for name, value in expected["model"].items())

    alone = data_parallel.train(tmp_path / "whole", 201, 1)
    assert data_parallel.accuracy(alone) > 0.9

"""The character transformer learns a text, and resumes exactly."""

import pytest

import pullback as pb
from examples.char_transformer import main

SMALL = "--context 8 --width 16 --heads 2 --layers 1 --batch 8 --lr 0.02 --temperature 0.05"


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "text").write_text("pull back. " * 20)

    def run(checkpoint, *options):
        paths = str(tmp_path / "text"), "--checkpoint", str(tmp_path / checkpoint)
        with pb.kernels("reference"):
            main([*paths, *SMALL.split(), "--length", "18", *options])
        return capsys.readouterr().out.splitlines()

    return run


def test_it_learns_and_resumes_with_the_same_bits(run, tmp_path):
    whole = run("whole", "--steps", "70", "--prompt", "pull")
    assert whole[-1] == "pull back. pull back. "
    run("parts", "--steps", "10")
    resumed = run("parts", "--steps", "70", "--prompt", "pull")
    assert resumed[0].startswith("resumed at step 10") and resumed[1:] == whole
    a, b = (pb.load(tmp_path / name)["model"] for name in ("whole", "parts"))
    assert [x.tolist() for x in a.values()] == [x.tolist() for x in b.values()]


def test_an_unknown_character_in_the_prompt(run):
    with pytest.raises(SystemExit, match="does not know the characters 'hs'"):
        run("checkpoint", "--prompt", "push")

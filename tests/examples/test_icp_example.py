"""The ICP example aligns clouds, and its gradient is wrong yet useful."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb

pytest.importorskip("scipy")
from examples.icp import MOTION, clouds, descend, icp, main, move


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_recovers_a_known_motion(device, dtype):
    source, target = (cloud.astype(dtype) for cloud in clouds(200))
    transform, residual = icp(source, np.zeros(6, dtype), target)
    assert (transform.device, transform.dtype, residual.shape) == (device, dtype, (200, 3))
    assert np.abs(transform.numpy() - MOTION).max() < 1e-4
    assert np.abs(residual.numpy()).max() < 1e-4


def test_the_transform_is_what_the_guess_leaves(device):
    source, _ = clouds(200)
    motion = np.array([3, -2, 1, 0.5, 2, -1])
    target, guess = move(source, motion), motion + 0.05
    transform, _ = icp(source[:150], guess, target)
    assert_allclose(move(move(source, guess), transform.numpy()), target, atol=1e-9)


@pytest.mark.parametrize("output", [0, 1], ids=["transform", "residual"])
def test_the_gradient_is_not_the_true_one(device, output):
    source, target = clouds(8, noise=0.02)
    assert 1e-3 < pb.gradient_error(lambda *xs: icp(*xs)[output], source, np.zeros(6), target) < 2


def test_descent_lowers_the_residual_and_finds_the_motion(device):
    history, guess = descend(*clouds(200, noise=0.02))
    assert (np.diff(history) < 0).all()
    assert history[-1] < history[0] / 1000
    assert_allclose(guess.numpy(), MOTION, atol=5e-3)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"icp: target must be .* not \(5, 2\)"):
        icp(np.ones((5, 3)), np.zeros(6), np.ones((5, 2)))
    with pytest.raises(ValueError, match="icp: ego_motion must be 6"):
        icp(np.ones((5, 3)), np.zeros(3), np.ones((5, 3)))


def test_the_script_shows_the_checker_blaming_icp(capsys):
    main([])
    report = capsys.readouterr().out.partition("check_gradients says: ")[2]
    assert report.startswith("the gradient is wrong")
    assert "icp" in report

"""Public models for the tests, which skip where the hub is out of reach."""

from pathlib import Path

import pytest


def downloaded(repository, *names):
    """The folder that holds these files of the repository."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        paths = [hub.hf_hub_download(repository, name) for name in names]
    except OSError as error:
        pytest.skip(f"{repository} is not in the cache, and the hub does not give it: {error}")
    return Path(paths[0].removesuffix(str(Path(names[0]))))

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Test workers run side by side, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ASRKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and other tools' files."""
    folder = Path(os.environ.get("ASRKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs real data in {folder}; ASRKIT_TEST_DATA names another folder")
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process: cli("score", a, b) gives (exit code, stdout, stderr)."""
    from asrkit.cli.main import main

    def run(*args):
        try:
            main([str(arg) for arg in args])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return (code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def beeps(tmp_path_factory):
    """Manifests for training and testing."""
    from tiny import write_corpus

    folder = tmp_path_factory.mktemp("beeps")
    return write_corpus(folder / "train", 60), write_corpus(folder / "test", 12, seed=1)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, beeps):
    """The folder of a finished run with both heads. Tests must leave it as it is."""
    from tiny import TINY

    from asrkit.cli.main import main

    run = tmp_path_factory.mktemp("trained") / "run"
    main(
        [
            "train",
            *TINY,
            f"data.train={beeps[0]}",
            f"data.test={beeps[1]}",
            f"run_dir={run}",
            "trainer.max_epochs=20",
        ]
    )
    return run

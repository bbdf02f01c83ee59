"""Every way to check the project. Plain ``nox`` runs ruff, mypy and the tests."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "virtualenv"

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
# The release that the figures in docs/ were measured with. The library itself takes 2.0 or later.
TORCH = "torch==2.13.0"
PYTEST = ("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")
BENCHMARKS = (
    *("codec", "scale", "patterns", "sampling", "mel"),
    *("peers", "remote", "merge_splits", "image_pairs"),
)


def install(session, *groups):
    session.install(TORCH, "-e", ".[all]", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session):
    """Run ruff on all code, and mypy on the source."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def tests(session):
    """Run the tests. Arguments after -- go to pytest."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs)


@nox.session
def demo(session):
    """Pack generated tokens, and load an epoch of them."""
    session.install(TORCH, ".")
    session.run("torchdata-kit", "demo")


@nox.session
def bench(session):
    """Measure every target: nox -s bench -- [NAME ...] [--original FOLDER] [--data FOLDER]."""
    install(session, "bench")
    options = list(session.posargs)
    names = []
    while options and options[0] in BENCHMARKS:
        names.append(options.pop(0))
    failed = []
    for name in names or BENCHMARKS:
        try:
            session.run("python", "-m", f"benchmarks.{name}", *options)
        except nox.command.CommandFailed:
            failed.append(name)
    if failed:
        session.error(f"These missed a target, or failed: {', '.join(failed)}")


@nox.session
def seaweedfs(session):
    """Run every test that uses S3 against SeaweedFS, a real server, from conda-forge."""
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda is None:
        session.error("This session needs micromamba, mamba or conda on the PATH.")
    prefix = session.cache_dir.resolve() / "seaweedfs"
    weed = prefix / "bin" / "weed"
    if not weed.exists():
        channel = ("--override-channels", "-c", "conda-forge")
        session.run(conda, "create", "-qy", "-p", str(prefix), *channel, "seaweedfs", external=True)
    install(session, "test")
    session.run("pytest", "-m", "s3", *session.posargs, env={"TORCHDATA_KIT_WEED": str(weed)})


@nox.session
def package(session):
    """Build the sdist and its wheel, and use the wheel and a git URL from empty environments."""
    session.install("build")
    with tempfile.TemporaryDirectory() as scratch:
        session.run("python", "-m", "build", "--outdir", scratch, silent=True)
        (wheel,) = Path(scratch).glob("*.whl")
        for name, requirement in (("wheel", str(wheel)), ("git", f"git+{ROOT.as_uri()}")):
            use_from_outside(session, requirement, Path(scratch, name))


def use_from_outside(session, requirement, folder):
    """Install into a new environment, and run the demo and a merge in a folder beside it."""
    programs = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    session.run("python", "-m", "venv", str(programs.parent))
    for job, sequence in enumerate("ab"):
        shard = {"sequences": {sequence: [f"{sequence}.tar"]}}
        (folder / f"split_all_{job}.json").write_text(json.dumps(shard))
        (folder / f"stats_all_{job}.txt").write_text(f"job {job}\n")

    with session.chdir(folder):
        session.run(programs / "pip", "install", TORCH, requirement, external=True, silent=True)
        session.run(programs / "torchdata-kit", "demo", external=True)
        session.run(programs / "torchdata-kit", "merge", "splits", ".", external=True)
    merged = json.loads((folder / "split_all.json").read_text())["sequences"]
    if merged != {"a": ["a.tar"], "b": ["b.tar"]}:
        session.error(f"The merge gave {merged}.")
    if not list(folder.glob("env/**/torchdata_kit/py.typed")):
        session.error("py.typed was not installed.")

"""What the tests run in a process of its own: the Hub clients read their endpoint on import."""

import contextlib
import io
import os
import sys


def start(environment):
    """Point the clients at the stand-in, and make any other address an error."""

    def stay_on_loopback(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            assert host == "127.0.0.1", f"tried to reach {host}"

    assert "huggingface_hub" not in sys.modules
    os.environ.update(environment)
    sys.addaudithook(stay_on_loopback)
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    assert environment["HF_ENDPOINT"] == datasets.config.HF_ENDPOINT


def merge(repository, **options):
    from torchdata_kit import merge_dataset_revisions

    return merge_dataset_revisions(repository, **options)


def merge_in(folder, repository):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return merge(repository)
    finally:
        os.chdir(before)


def load(repository, config, split="train"):
    import datasets

    return datasets.load_dataset(repository, config, split=split).to_dict()


def command(*argv):
    from torchdata_kit.cli import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main(argv), out.getvalue(), err.getvalue()


def has_imported(module):
    return module in sys.modules

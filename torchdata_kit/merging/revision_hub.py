"""The three things that a merge asks of the Hugging Face Hub, with this library's errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchdata_kit.errors import ConfigError, DataError, require_extra
from torchdata_kit.merging.revision_chunks import Chunk


def list_branches(repository: str) -> dict[str, str]:
    """Each branch's latest commit."""
    endpoint = require_extra("datasets", "hub").config.HF_ENDPOINT
    api = require_extra("huggingface_hub", "hub").HfApi(endpoint=endpoint)
    with _translating_errors(repository, ConnectionError):
        refs = api.list_repo_refs(repository, repo_type="dataset")
    return {branch.name: branch.target_commit for branch in refs.branches}


def load_chunk(repository: str, split: str, chunk: Chunk) -> Any:
    """One split at one commit. No version of ``datasets`` since 4.0 runs a repository's code."""
    datasets = require_extra("datasets", "hub")
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise ImportError('This needs datasets 4.0 or later. Run: pip install -U "datasets>=4"')
    where = f"{repository}, branch {chunk.branch}"
    with _translating_errors(where, DataError):
        builder = datasets.load_dataset_builder(repository, revision=chunk.commit)
    # Whatever the revision, datasets prefers a local folder of that name, and in an outage it
    # falls back on what it cached last, which is another chunk.
    if chunk.commit not in (builder.base_path or ""):
        raise ConnectionError(
            f"{where}: got a local copy instead of commit {chunk.commit}. Either the Hub failed "
            f"to answer, or the working directory has a folder named {repository}."
        )
    with _translating_errors(where, DataError):
        builder.download_and_prepare()
        return builder.as_dataset(split=split)


def push(dataset: Any, repository: str, config: str, split: str, private: bool) -> str:
    """Commit a config to the main branch, and give that commit's URL."""
    with _translating_errors(f"Pushing {config} to {repository}", ConnectionError):
        commit = dataset.push_to_hub(repository, config_name=config, split=split, private=private)
    return str(commit.commit_url)


@contextlib.contextmanager
def _translating_errors(where: str, otherwise: type[Exception]) -> Iterator[None]:
    """Raise the Hub clients' errors, which have no common base, as this library's own."""
    hub = require_extra("huggingface_hub.errors", "hub")
    try:
        yield
    except hub.HFValidationError as error:
        raise ConfigError(f"{where}: {error}") from None
    except hub.RepositoryNotFoundError:
        advice = "Check its name and, if it is private, log in or set HF_TOKEN."
        raise FileNotFoundError(f"{where}: the Hub shows no such dataset. {advice}") from None
    except hub.HfHubHTTPError as error:
        is_refused = getattr(error.response, "status_code", None) in (401, 403)
        raise (PermissionError if is_refused else ConnectionError)(f"{where}: {error}") from None
    except Exception as error:
        kind = type(error).__name__
        is_outage = "Connect" in kind or "Timeout" in kind
        raise (ConnectionError if is_outage else otherwise)(f"{where}: {kind}: {error}") from error

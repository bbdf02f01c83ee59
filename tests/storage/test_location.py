import zipfile
from pathlib import Path

import numpy as np
import pytest

from torchdata_kit import ConfigError
from torchdata_kit.storage.location import Location, is_plain_name
from torchdata_kit.storage.reading import listing, read


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in ("a/b", "./a/b/", Path("a/b"), "~/a/b", f"file://{tmp_path}/a/b"):
        assert Location.of(spelling) == Location(f"{tmp_path}/a/b")


@pytest.mark.parametrize(
    ("url", "parent", "name", "child"),
    [
        ("s3://bucket/a/b/", "s3://bucket/a", "b", "s3://bucket/a/b/x"),
        ("s3://bucket/a", "s3://bucket", "a", "s3://bucket/a/x"),
        ("memory://a", "memory://", "a", "memory://a/x"),
        ("zip://a/b::s3://c/d.zip", "zip://a::s3://c/d.zip", "b", "zip://a/b/x::s3://c/d.zip"),
        ("simplecache::s3://c/d", "simplecache::s3://c", "d", "simplecache::s3://c/d/x"),
    ],
)
def test_a_url_has_a_parent_a_name_and_children(url, parent, name, child):
    location = Location.of(url)
    assert (location.parent.url, location.name, (location / "x").url) == (parent, name, child)


def test_a_chained_url_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("corpus/deep/a.txt", "text")
    corpus = Location.of(f"zip://corpus::file://{tmp_path}/all.zip")
    assert listing(corpus) == {"deep": None}
    assert read(corpus / "deep/a.txt") == b"text"


@pytest.mark.parametrize("where", ["", None, 3, b"a", ["a"], np.zeros(3)])
def test_what_is_not_a_path_is_refused(where):
    with pytest.raises(ConfigError, match="Expected a path or a URL"):
        Location.of(where)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://name:hidden@host/a", "sftp://***@host/a"),
        ("sftp://name:hid@hidden@host/a", "sftp://***@host/a"),
        ("s3://name:hidden/hidden@bucket/a", "s3://***@bucket/a"),
        ("https://hidden@host/a", "https://***@host/a"),
        ("https://host/a?Signature=hidden&b=1", "https://host/a"),
        ("zip://a::ftp://name:hidden@host/b.zip", "zip://a::ftp://***@host/b.zip"),
        ("http://host:8000/a@b.wav", "http://host:8000/a@b.wav"),
        ("s3://bucket/a@b?.wav", "s3://bucket/a@b?.wav"),
    ],
)
def test_a_location_prints_without_its_secrets(url, shown):
    location = Location.of(url, {"token": "hidden"})
    assert str(location) == shown
    assert "hidden" not in f"{location!r} {location.name} {location.without_secrets(url)}"


def test_secret_options_are_found_at_any_depth():
    options = {"headers": {"Authorization": "hidden-1"}, "auth": ("hidden-2", b"hidden-3")}
    options |= {"token": {"value": "hidden-4\n"}, "region_name": "shown"}
    text = Location.of("s3://a", options).without_secrets(repr(options))
    assert "hidden" not in text
    assert "shown" in text


def test_only_names_that_stay_inside_their_folder_are_plain():
    assert all(map(is_plain_name, ["a", "a/b", "..a", "a b [1]"]))
    assert not any(map(is_plain_name, ["", "/a", "../a", "a/../..", "..\\a", "a\0", "a::s3://b"]))

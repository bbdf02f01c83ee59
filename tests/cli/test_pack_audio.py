from unittest import mock

import torchdata_kit
from torchdata_kit.cli import main


def test_the_options_are_the_keywords_of_pack_audio(monkeypatch, capsys):
    monkeypatch.setattr(torchdata_kit, "pack_audio", packer := mock.Mock(), raising=False)
    assert main(["pack", "audio", "in", "out"]) == 2
    assert "--sample-rate" in capsys.readouterr().err
    options = ["--sample-rate", "16000", "--path-map", "a=b", "--append"]
    assert main(["pack", "audio", "in", "out", *options]) == 0
    packer.assert_called_once_with(
        source="in", dest="out", sample_rate=16000, path_map={"a": "b"}, append=True
    )

import json

from torchdata_kit.cli import main
from torchdata_kit.diagnostics.demo import DemoReport


def test_the_demo_prints_a_batch_its_speed_and_its_padding(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--json"]) == 0
    report = DemoReport(**json.loads(capsys.readouterr().out))
    size, codebooks, width = report.batch_shapes["y"]
    assert (report.items, codebooks) == (1000, 4)
    assert size * width <= 10_000
    assert [row.index(2052) for row in report.first_columns] == [0, 1, 2, 3]
    assert 0 < report.padding < 0.15
    assert "items a second" in str(report)
    assert list(tmp_path.iterdir()) == []

"""The figures of the README and the docs are those on record, and a slow run of a peer does not raise them."""

import copy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from convsmith.bench import records
from convsmith.bench.networks import best_peer_us


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return import_module("report")


def test_the_pages_show_the_recorded_results(report):
    results = report.read(report.RECORDED)
    for page, parts in report.PARTS.items():
        text = (report.ROOT / page).read_text()
        assert text.count("<!-- end -->") == len(parts)
        assert text == report.drawn(page, results), "run python tools/report.py draw"


def test_a_loss_is_found_in_its_suite_alone(report):
    old = report.read(report.RECORDED)
    new = copy.deepcopy(old)
    for row in new["float16"]["large"]:
        row["apart"]["convsmith_us"] *= 1.05
    new["networks"]["networks"][0]["convsmith_us"] *= 1.1
    changes = {name: round(change, 3) for name, change in report.changes(new, old).items() if change}
    assert changes == {"float16: large, apart": 0.05, "networks: resnet50, batch 1": 0.1}


@pytest.mark.parametrize(
    ("model", "peers_us", "counted_us"),
    [
        ("H100 80GB HBM3", {"eager": 900, "torch.compile": 105}, 100),
        ("H100 80GB HBM3", {"torch.compile": 116, "max-autotune": 90}, 90),
        ("A100", {"torch.compile": 300}, 300),
    ],
)
def test_the_best_peer_that_counts(model, peers_us, counted_us, monkeypatch):
    gpu = SimpleNamespace(target=SimpleNamespace(model=f"NVIDIA {model}"))
    assert records._table(records.NETWORKS)["resnet50", "1", "best"]
    monkeypatch.setattr(records, "_table", lambda _: {("net", "1", "best"): 100})
    monkeypatch.setattr(records, "current_ordinal", lambda: 0)
    monkeypatch.setattr(records, "gpu_at", lambda _: gpu)
    assert best_peer_us("net", 1, peers_us) == counted_us


def test_a_layers_record_counts_only_against_a_run_over_15_percent_slower():
    assert [records.guarded_us(*each) for each in ((11.4, 10), (11.6, 10), (8, 10), (50, None))] == [11.4, 10, 8, 50]

import numpy as np
import pytest
import torch
from guarding import DATA
from scipy.stats import shapiro
from toys import linear

import stockade
from stockade.core.guarded import State
from stockade.extraction.monitors import Distances, ExtractionWarning, Prada, status


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def one_class(rows):
    return Distances(2000, 1).add(rows, torch.zeros(len(rows), dtype=torch.long))


def test_prada_tells_near_copies_from_honest_queries():
    rows = normal(400, 50)
    assert one_class(rows)[-1] > 0.98
    assert one_class(torch.cat([rows[:200], rows[:200] + 0.05 * normal(200, 50, seed=1).sign()]))[-1] < 0.8
    assert one_class(rows[:100]) == []
    assert one_class(rows[:1].repeat(120, 1))[-1] == 0


def test_prada_agrees_with_the_papers_steps_written_out():
    rows, labels = normal(400, 6), torch.arange(400) % 3
    rows[-5:], labels[:5] = rows[-5:] * 10, 3  # outliers, and a class that is too rare to count
    stored, kept, thresholds, logs = {}, {}, {}, {}
    for row, label in zip(rows.double().numpy(), labels.tolist(), strict=True):
        if label not in stored:
            stored[label], kept[label], thresholds[label], logs[label] = [row], [0], 0, []
            continue
        logs[label].append(distance := min(np.linalg.norm(row - other) for other in stored[label]))
        if distance > thresholds[label]:
            stored[label].append(row)
            kept[label].append(distance)
            thresholds[label] = max(thresholds[label], np.mean(kept[label]) - np.std(kept[label]))
    pool = np.concatenate([log for log in logs.values() if len(log) >= 10])
    expected = shapiro(pool[abs(pool - pool.mean()) < 3 * pool.std()]).statistic
    assert Distances(2000, 4).add(rows, labels)[-1] == pytest.approx(expected, abs=1e-5)


def test_prada_is_bounded_and_forgets_old_queries():
    memory, rows = Distances(40, 2), normal(5600, 50)
    rows[:500] = rows[0]
    found = memory.add(rows, torch.arange(5600) % 2)
    assert (found[10], len(memory.log), [len(group.rows) for group in memory.groups.values()]) == (0, 5000, [20, 20])
    assert found[-1] > 0.99


def test_prada_keeps_clients_apart_and_repeats_itself_only_as_queries_double():
    watcher, pixels = Prada().watch(State(delta=torch.tensor(0.9)), 2), normal(1000, 2, 5, 5)
    labels, alarms = torch.full((10,), -1), []
    for part in pixels.split(10):
        alarms += [*watcher.see("honest", part, labels), *watcher.see("thief", pixels[:10], labels)]
    assert {alarm.clients for alarm in alarms} == {("thief",)}
    assert [alarm.figures["queries"] for alarm in alarms] == [110, 220, 440, 880]


def test_status_is_the_share_of_the_labels_information():
    labels = torch.arange(400) % 4
    assert status(labels, labels) == pytest.approx(1)
    assert status(labels * 0, labels) == pytest.approx(0)
    assert status(labels // 2, labels) == pytest.approx(0.5)
    assert status(labels, labels // 2) == pytest.approx(1)


def clusters(*chosen, count=200, seed=0):
    labels = torch.tensor(chosen).repeat(count // len(chosen))
    return (0.2 + 0.6 * torch.eye(4)[labels] + 0.02 * normal(count, 4, seed=seed)).view(-1, 1, 2, 2), labels


def test_colluders_are_found_among_bystanders():
    pixels, labels = clusters(0, 1, 2, 3, count=1000)
    watcher = ExtractionWarning().watch(State(rows=pixels.flatten(1), labels=labels, limit=torch.tensor(0.7)), 4)
    assert not [*watcher.see("ann", *clusters(0, 1, seed=1)), *watcher.see("bystander", *clusters(0, seed=2))]
    (alarm,) = watcher.see("bob", *clusters(2, 3, count=400, seed=3))
    assert sorted(alarm.clients) == ["ann", "bob"]
    assert alarm.figures["status"] > 0.9
    assert max(watcher.statuses.values()) < 0.55
    assert not list(watcher.see("bob", *clusters(2, 3, count=400, seed=4)))
    assert [alarm.clients for alarm in watcher.see("eve", *clusters(0, 1, 2, 3, seed=5))] == [("eve",)]
    assert not list(watcher.see("refused", pixels, torch.full((1000,), -1)))


def test_guard_fits_both_and_they_change_no_answer(tmp_path):
    model = linear(torch.eye(3).repeat_interleave(64, 1), [0, 0, 0])
    methods = ["prada:streams=19,length=200", "extraction-warning"]
    stockade.guard(model, DATA, method=methods, audited=0, out=tmp_path / "out")
    guarded = stockade.load(model, weights=tmp_path / "out" / "model")
    assert torch.allclose(guarded(DATA[0]), model(DATA[0]))
    prada, warning = (guard.method.watch(guard.state, 3) for guard in guarded.guards)
    assert 0.9 < prada.delta < 0.99
    assert warning.limit == pytest.approx(0.7, abs=0.02)
    assert not list(prada.see("ann", DATA[0][:200], DATA[1][:200]))
    assert list(prada.see("ann", DATA[0][:200] * 0.99, DATA[1][:200]))
    assert list(warning.see("ann", *DATA))


def test_a_model_with_one_answer_cannot_be_watched():
    with pytest.raises(stockade.InputError, match="several classes"):
        stockade.guard(linear(torch.zeros(3, 192), [1, 0, 0]), DATA, method="extraction-warning", audited=0)

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import jaxhmm as jh
from jaxhmm import ion
from jaxhmm.cli import main
from jaxhmm.ion import tracking
from tests.ion.conftest import LENGTH, RATE, accuracy, simulate

EXAMPLES = [Path(__file__).parents[2] / f"examples/receptor_{molar}.dwt" for molar in ("1uM", "30uM")]
LEAD_IN = LENGTH / RATE
SETTINGS = {"memory": 0.5, "lead_in": LEAD_IN}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def command(*arguments, input=None):
        environment = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
        return CliRunner().invoke(main, ["ion", *map(str, arguments)], input, environment, catch_exceptions=False)

    return command


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_idealize_writes_results_that_agree(command, tmp_path, untidy):
    made, expected = untidy
    trace, folder = tmp_path / "$cell_1$.csv", tmp_path / "new/results"
    np.savetxt(trace, np.c_[np.arange(LENGTH) / RATE, -2e-12 * made.current], delimiter=",", header="t (s),I (A)")
    run = command("idealize", trace, "-o", folder)
    assert run.output == (folder / "report.txt").read_text()
    assert "Level 1 is taken as closed" in run.output
    path = np.load(folder / "path.npy")
    assert np.mean(path == 1 - expected.path) > 0.9995

    events = table(folder / "events.csv")
    levels, seconds = ([float(row[name]) for row in events] for name in ("level", "duration_s"))
    np.testing.assert_array_equal(np.repeat(levels, np.rint(np.multiply(seconds, RATE)).astype(int)), path)
    header, *dwells = (folder / "events.dwt").read_text().splitlines()
    assert header.startswith(f"Segment: 1 Dwells: {len(events)} Sampling(ms): 0.1 Start(ms): 0 ClassCount: 2 ")
    assert np.array(header.split()[-4::2], float) == pytest.approx(-2 * expected.amplitudes, abs=1e-3)
    np.testing.assert_allclose(np.loadtxt(dwells), np.c_[1 - np.array(levels), 1e3 * np.array(seconds)])
    assert [row["closed"] for row in table(folder / "levels.csv")] == ["0", "1"]
    rates = {row["from"]: (float(row["lower_95"]), float(row["upper_95"])) for row in table(folder / "rates.csv")}
    assert rates["C"][0] < 200 < rates["C"][1] < rates["O"][0] < 400 < rates["O"][1]

    model = jh.load(folder / "model.jaxhmm", types=[ion.Levels])
    y = -2e-12 * (made.current - expected.drift - expected.hum)
    states = model.posterior(y, inputs=ion.previous(y)).states
    assert np.mean(np.asarray(model.emissions.level)[np.argmax(states, 1)] == path) > 0.999
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_noise_gets_a_report_too(command, tmp_path, rng):
    run = command(
        "idealize", "-", "--dtype=float64", "--sample-rate=1e4", "-o", tmp_path, input=rng.normal(size=LENGTH).tobytes()
    )
    assert "There is one level" in run.output
    assert table(tmp_path / "rates.csv") == []


@pytest.mark.slow
def test_rates_from_the_files_of_idealize_agree_with_its_own(command, tmp_path, untidy):
    _, result = untidy
    ion.write(result, tmp_path)
    for name in "events.csv", "events.dwt":
        run = command("rates", tmp_path / name, "-o", tmp_path / "fit", "--scheme=C-O", "--dead-time=5e-4")
        assert run.output == (tmp_path / "fit/report.txt").read_text()
        found = [float(row["rate_per_s"]) for row in table(tmp_path / "fit/rates.csv")]
        assert found == pytest.approx(result.rates.value, rel=0.05)


@pytest.mark.slow
def test_rates_writes_tables_that_agree(command, tmp_path):
    options = "--scheme=C0-C1-O", "--binding=C0>C1", "--concentrations=1e-6,3e-5", "--dead-time=5e-5"
    known = "--fix=O>C1=800", "--tie=C1>O = 4 * C1>C0", "--start=C0>C1=1e6", "--critical-time=1e-3,5e-4"
    run = command("rates", *EXAMPLES, "-o", tmp_path, *options, *known)
    assert "with 2 free rates" in run.output
    rates = table(tmp_path / "rates.csv")
    assert [row["per_molar"] for row in rates] == ["1", "0", "0", "0"]
    assert [float(row["rate_per_s"]) for row in rates] == pytest.approx([2e7, 1500, 6000, 800], rel=0.1)
    opened = [row for row in table(tmp_path / "components.csv") if row["level"] == "1"]
    assert [(float(row["time_constant_s"]), float(row["area"])) for row in opened] == [(1 / 800, 1)] * 2
    level, time = np.loadtxt(EXAMPLES[0], skiprows=1).T
    bursts = [row for row in table(tmp_path / "bursts.csv") if row["record"] == "1"]
    assert len(bursts) == pytest.approx(np.sum(time[level == 0] > 1), rel=0.03)
    assert sum(float(row["open_time_s"]) for row in bursts) == pytest.approx(time @ level / 1e3, rel=0.01)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_in_rates_get_one_line(command, tmp_path):
    (tmp_path / "cut.dwt").write_text("Segment: 1 Dwells: 3\n0\t1.5\n1\t0.5\n")
    for arguments, message in [
        ([tmp_path / "cut.dwt"], "cut.dwt: line 1 announces 3 dwells, but 2 follow it"),
        (["--binding=C>O", "--concentrations=1e-6"], "one value for each record, but has 1 for 2"),
        (["--concentrations=1uM,30uM"], "plain numbers"),
        (["--fix=C>O=1", "--fix=C>O=2"], "two values"),
        (["--fix=C>O=1,O>C=3", "--tie=O>C=C>O"], "contradict each other, by a factor of 3"),
        (["--tie=O>C=C>O*2"], "in the form"),
    ]:
        run = command("rates", *EXAMPLES, *arguments, "--scheme=C-O", "-o", tmp_path / "out")
        assert run.exit_code
        assert message in run.output.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_mistakes_get_one_line_and_lose_nothing(command, tmp_path):
    trace = tmp_path / "events.csv"
    trace.write_text("1.5\n0.2\n" * 50)
    for arguments, message in [
        (["-o", tmp_path], "would overwrite"),
        (["-o", tmp_path / "out"], "give --sample-rate"),
        (["-o", tmp_path / "out", "--episodes", "3-1"], "rising ranges"),
        (["-o", tmp_path / "out", "--window", "3-5"], "two times in seconds"),
        (["-o", tmp_path / "out", "--sample-rate=100", "--window", ":0.6", "--exclude", "0.3:"], "left out, got 30"),
    ]:
        run = command("idealize", trace, *arguments)
        assert run.exit_code
        assert message in run.output.splitlines()[-1]
    assert trace.read_text() == "1.5\n0.2\n" * 50
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def changing(tmp_path_factory):
    """Gating, a long closure during which the baseline moves by two steps, and quicker gating; with hum throughout."""
    parts = [simulate(length=3 * LENGTH).open_channels, np.zeros(4 * LENGTH, int)]
    truth = np.concatenate([*parts, simulate([[0, 600], [400, 0]], length=3 * LENGTH - 99).open_channels])
    t = np.arange(len(truth))
    baseline = np.interp(t, [3 * LENGTH, 7 * LENGTH], [0, 2])
    y = 1e-12 * (
        truth + baseline + 0.3 * np.sin(2 * np.pi * 50 * t / RATE) + 0.2 * np.random.default_rng(0).normal(size=len(t))
    )
    y[20_000:20_010], y[30_000:34_200] = 1e-10, np.nan
    folder = tmp_path_factory.mktemp("whole")
    ion.track([y], RATE, folder, **SETTINGS)
    return y, truth, folder


def assert_same_outputs(folder, expected):
    for name in (tracking.LEVELS, tracking.PARAMETERS):
        assert (folder / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.slow
def test_track_follows_changes_and_holds_an_unvisited_level(changing):
    y, truth, folder = changing
    seen = ~np.isnan(y)
    assert accuracy(np.load(folder / "levels.npy")[seen], truth[seen]) > 0.99
    rows = np.genfromtxt(folder / "parameters.csv", delimiter=",", names=True)
    assert rows["amplitude_1"] - rows["amplitude_0"] == pytest.approx(1e-12, abs=5e-14)
    assert rows["amplitude_0"][[5, -1]] == pytest.approx([0, 2e-12], abs=5e-14)
    assert rows["rate_0_1"][[5, -1]] == pytest.approx([200, 600], rel=0.25)
    assert rows["time_s"][-1] == len(y) / RATE


@pytest.mark.slow
def test_track_resumes_from_whatever_a_kill_leaves(changing, tmp_path, monkeypatch):
    y, _, whole = changing
    monkeypatch.setattr(tracking, "CHECKPOINT_SECONDS", 0)

    def chunks():
        yield from np.array_split(y[:70_001], 37)
        shutil.copytree(tmp_path / "running", tmp_path / "killed")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ion.track(chunks(), RATE, tmp_path / "running", **SETTINGS)
    with open(tmp_path / "killed/parameters.csv", "a") as file:
        file.write("7.3,half a ro")
    with pytest.raises(FileExistsError, match="--resume"):
        ion.track([y], RATE, tmp_path / "killed")
    with pytest.raises(ValueError, match="another recording"):
        ion.track([-y], RATE, tmp_path / "killed", resume=True)
    ion.track([y], RATE, tmp_path / "killed", resume=True)
    assert_same_outputs(tmp_path / "killed", whole)

    done = len(np.load(tmp_path / "running/levels.npy"))
    ion.track([y[done:]], RATE, tmp_path / "running", resume=True, live=True)
    assert_same_outputs(tmp_path / "running", whole)


def test_track_waits_on_a_pipe_for_gating_to_start(command, tmp_path, rng):
    made = simulate(length=2 * LENGTH)
    samples = np.r_[0.2 * rng.normal(size=LENGTH), made.current].astype("float32").tobytes()
    run = command(
        "track", "-", "--dtype=float32", "--sample-rate=1e4", "--lead-in", LEAD_IN, "-o", tmp_path, input=samples
    )
    assert run.output.startswith("amplitude_0")
    levels = np.load(tmp_path / "levels.npy")
    assert (levels[:LENGTH] == -1).all()
    assert accuracy(levels[LENGTH:], made.open_channels) > 0.99


@pytest.fixture(scope="module")
def growing():
    """Levels of 0 and 5, joined by 10 after the lead-in. Then the baseline jumps by 2."""
    later = simulate([[0, 100], [200, 0]], channels=2, length=3 * LENGTH).open_channels
    truth = np.r_[simulate(length=2 * LENGTH).open_channels, later]
    noise = 0.5 * np.random.default_rng(0).normal(size=len(truth))
    return 5 * truth + noise + 2 * (np.arange(len(truth)) >= 4 * LENGTH), truth


@pytest.mark.slow
def test_track_takes_up_a_new_level_and_follows_a_jump(growing, tmp_path):
    y, truth = growing
    ion.track([y], RATE, tmp_path / "whole", **SETTINGS)
    assert accuracy(np.load(tmp_path / "whole/levels.npy"), truth) > 0.99
    rows = np.genfromtxt(tmp_path / "whole/parameters.csv", delimiter=",", names=True)
    found = np.array([rows[f"amplitude_{k}"] for k in range(3)]).T
    expected = np.repeat([[0, 5, np.nan], [0, 5, 10], [2, 7, 12]], [8, 8, 4], axis=0)
    np.testing.assert_allclose(found, expected, atol=0.15)
    assert rows["rate_2_1"][-1] == pytest.approx(400, rel=0.3)

    # A kill may come after the table has gained the level's columns, and before the checkpoint has the level.
    ion.track([y[:LENGTH]], RATE, tmp_path / "killed", **SETTINGS)
    shutil.copy(tmp_path / "whole/parameters.csv", tmp_path / "killed")
    ion.track([y], RATE, tmp_path / "killed", resume=True)
    assert_same_outputs(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.slow
def test_track_keeps_to_a_set_number_of_levels(growing, tmp_path):
    y, truth = (x[: 3 * LENGTH] for x in growing)
    assert ion.track([y], RATE, tmp_path / "two", levels=2, **SETTINGS).values()[:2] == pytest.approx([0, 5], abs=0.1)
    assert np.mean(np.load(tmp_path / "two/levels.npy")[truth == 2] == -1) > 0.8
    three = ion.track([y], RATE, tmp_path / "three", levels=3, **SETTINGS)
    assert np.sort(three.values()[:3]) == pytest.approx([0, 5, 10], abs=0.1)


def test_track_goes_on_from_a_checkpoint_of_version_1(tmp_path):
    """That release wrote the folder from the first 20,480 of these samples."""
    made, old = simulate(length=2 * LENGTH, hum=0.3, seed=7), Path(__file__).parent / "data/version_1"
    folder = shutil.copytree(old, tmp_path / "run")
    opened = ion.track([made.current[:20_480]], RATE, folder, resume=True)
    assert_same_outputs(folder, old)
    assert opened.values() == pytest.approx(np.loadtxt(old / "parameters.csv", delimiter=",", skiprows=1)[-1, 1:], 1e-6)
    assert (opened.state.steps, opened.baseline.mains) == (20_480, pytest.approx(50, abs=0.1))
    assert ion.track([made.current], RATE, folder, resume=True).state.steps == 2 * LENGTH
    assert (folder / "parameters.csv").read_text().startswith((old / "parameters.csv").read_text())
    assert accuracy(np.load(folder / "levels.npy"), made.open_channels) > 0.99

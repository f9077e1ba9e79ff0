import csv
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import jaxhmm as jh
from jaxhmm import ion
from jaxhmm.cli import main
from jaxhmm.ion import tracking
from tests.ion.conftest import LENGTH, RATE, accuracy, simulate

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


def test_mistakes_get_one_line_and_lose_nothing(command, tmp_path):
    trace = tmp_path / "events.csv"
    trace.write_text("1.5\n0.2\n" * 50)
    for arguments, message in [
        (["-o", tmp_path], "would overwrite"),
        (["-o", tmp_path / "out"], "give --sample-rate"),
        (["-o", tmp_path / "out", "--episodes", "3-1"], "rising ranges"),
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


def test_track_follows_changes_and_holds_an_unvisited_level(changing):
    y, truth, folder = changing
    seen = ~np.isnan(y)
    assert accuracy(np.load(folder / "levels.npy")[seen], truth[seen]) > 0.99
    rows = np.genfromtxt(folder / "parameters.csv", delimiter=",", names=True)
    assert rows["amplitude_1"] - rows["amplitude_0"] == pytest.approx(1e-12, abs=5e-14)
    assert rows["amplitude_0"][[5, -1]] == pytest.approx([0, 2e-12], abs=5e-14)
    assert rows["rate_0_1"][[5, -1]] == pytest.approx([200, 600], rel=0.25)
    assert rows["time_s"][-1] == len(y) / RATE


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

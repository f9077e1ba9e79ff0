"""Site scores: what they equal, and what they do not depend on."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxhmm as jh
from jaxhmm._utils.files import read_archive, write_archive
from jaxhmm.polya import bases, tails, tape
from jaxhmm.polya.evaluation import find_ending, find_threshold
from jaxhmm.polya.examples import HALF
from tests.polya.builders import dna, placements, small_model


@pytest.mark.parametrize("order", [2, 5])
def test_scores_and_elements_equal_enumeration(rng, order):
    model, sequence, sites = small_model(rng, order), dna(rng, 14) + "N" + dna(rng, 21), [0, 13, 17, 30, 35][-order:]
    expected = [list(placements(model, sequence, site)) for site in sites]
    (scores,) = model.site_scores([sequence])
    np.testing.assert_allclose(scores[sites], [logsumexp([odds for odds, _ in x]) for x in expected], atol=1e-10)
    if order == 5:
        found = model.elements(sequence, sites)
        assert [[element.start for element in x] for x in found] == [max(x)[1] for x in expected]
        assert [x[3] for x in found] == [("YA", site - 1, site + 1) for site in sites]


@pytest.mark.parametrize("name", ["arabidopsis", "arabidopsis-neural"])
def test_a_score_depends_only_on_the_bases_around_it(name, excerpt, float32, monkeypatch):
    model = jh.polya.load(name)
    before, after = model.scorer.context
    (whole,) = model.site_scores([excerpt])
    monkeypatch.setattr(tape, "LENGTH", 1000)
    mates = ["", "T" * 777, excerpt[16001:19000], "ACGT", "N" * 500 + excerpt[:700] + "N" * 500, excerpt[:700]]
    _, _, part, _, flanked, alone = model.site_scores(mates)
    np.testing.assert_array_equal(part[before:-after], whole[16001 + before : 19000 - after])
    np.testing.assert_array_equal(flanked[500:-500], alone)
    assert whole.std() > 1


def test_the_ending_goes_by_the_last_known_base_within_reach(arabidopsis, excerpt, float32):
    sequence = excerpt[:200] + "N" + excerpt[200:300] + "N" * 40 + excerpt[300:400] + "N" * 200 + excerpt[400:430]
    ending, after = np.arange(60, 0, -1, dtype=np.float32), arabidopsis.scorer.context[1]
    with_it, without = (
        dataclasses.replace(arabidopsis, weights=arabidopsis.weights._replace(ending=x)).site_scores([sequence])[0]
        for x in (ending, None)
    )
    following = np.array([len(sequence[t : t + after + 1].rstrip("N")) - 1 for t in range(len(sequence))])
    np.testing.assert_allclose(with_it - without, np.where(following < 0, 0, (60 - following).clip(0)), atol=1e-4)


def test_half_of_the_sites_still_reach_the_threshold_at_the_end_of_a_record(arabidopsis, excerpt, float32):
    model = dataclasses.replace(arabidopsis, weights=arabidopsis.weights._replace(ending=None))
    (places,) = model.sites([excerpt[:-100]], 3)
    places = places[places > 300]
    codes = np.stack([bases.window(excerpt, t - HALF, t + HALF + 1) for t in places])
    sites = [jh.polya.Examples("", "site", codes, *[places] * 3)]
    model = dataclasses.replace(model, threshold=find_threshold(model, sites))

    def recall(model, kept):
        scores = model.site_scores([excerpt[t - 300 : t + 1 + kept] for t in places])
        return np.mean([x[290:311].max() >= model.threshold for x in scores])

    mended = dataclasses.replace(model, weights=model.weights._replace(ending=find_ending(model, sites)))
    assert recall(model, 0) < 0.4
    assert [recall(mended, kept) for kept in (0, 10, 40)] == pytest.approx([0.5] * 3, abs=0.04)


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("GCGCAAAAA", "GCGCAAAAA"),
        ("GCGCAAAAAA", "GCGCANNNNN"),
        ("AATAAACaaaaaaaa", "AATAAACaNNNNNNN"),
        ("GCAAAAAAGAAAAAAAAC", "GCANNNNNNNNNNNNNNN"),
        ("GCAAAAAAAAGCGC", "GCAAAAAAAAGCGC"),
        ("uuuuuuuuGCAAAAAA", "NNNNNNNuGCANNNNN"),
        ("AAAAAAAA", "ANNNNNNN"),
    ],
)
def test_tails_are_recognised(sequence, expected):
    found = tails.masked(sequence)
    assert all(found[i:j] == expected[i:j] for i in range(20) for j in range(20))


def test_spelling_changes_nothing(arabidopsis, excerpt, float32):
    sequence = excerpt[:300] + "N" * 12 + excerpt[300:500]
    spellings = sequence.lower(), sequence.replace("T", "U"), sequence.replace("N" * 12, "RYSWKMBDHVnx")
    expected, *others = arabidopsis.site_scores([sequence, *spellings, f"{sequence[:60]}\r\n {sequence[60:]}\n"])
    for scores in others:
        np.testing.assert_array_equal(scores, expected)


def test_any_lengths_share_one_compilation(arabidopsis, excerpt, float32, compilations):
    arabidopsis.site_scores(["ACGT"])
    compilations.clear()
    assert len(arabidopsis.site_posteriors([excerpt[:n] for n in range(1000)])) == 1000
    assert arabidopsis.site_scores([]) == compilations == []


def test_bad_input_is_named(arabidopsis):
    with pytest.raises(TypeError, match="list of strings"):
        arabidopsis.site_scores("ACGT")
    with pytest.raises(TypeError, match=r"sequences\[1\] must be a string"):
        arabidopsis.site_scores(["A", None])
    with pytest.raises(ValueError, match=r"sequences\[0\] has 'é' at base 3"):
        arabidopsis.site_posteriors(["ACé"])
    with pytest.raises(ValueError, match="sites must be"):
        arabidopsis.elements("ACGT", [4])
    with pytest.raises(FileNotFoundError, match="arabidopsis-neural"):
        jh.polya.load("rice")


def test_a_saved_model_comes_back_and_a_damaged_one_is_refused(arabidopsis, excerpt, tmp_path, float32):
    path = tmp_path / "model"
    jh.polya.save(arabidopsis, path)
    again = jh.polya.load(path)
    np.testing.assert_array_equal(*(model.site_scores([excerpt[:500]]) for model in (again, arabidopsis)))
    parts = ((x.seen, x.weights, *map(dataclasses.astuple, x.utr[1:])) for x in (again, arabidopsis))
    jax.tree.map(np.testing.assert_array_equal, *parts)
    assert again.utr.reach == arabidopsis.utr.reach
    assert (again.threshold, again.provenance) == (arabidopsis.threshold, arabidopsis.provenance)
    header, arrays = read_archive(path, "poly(A) model")
    for name, array in {"signal1": arrays["signal1"] * np.nan, "spacers": arrays["spacers"][1:]}.items():
        write_archive(path, header["kind"], header, arrays | {name: array})
        with pytest.raises(ValueError, match="not a complete"):
            jh.polya.load(path)


def test_a_model_saved_by_the_first_release_opens_whole(float32):
    """The scores are those that jaxhmm 0.1.0 gave."""
    model = jh.polya.load(Path(__file__).with_name("data") / "version_1.jaxhmm")
    assert (model.names, model.anchor, model.threshold) == (("PAS", "YA"), 1, 1.25)
    assert (model.provenance, model.weights.network.dilations) == ({"credit": "random weights"}, (2,))
    expected = [0.1077, 0.1568, 0.5344, 0.7421, 0.8373, 1.1041, -0.0802, 0.3321, 2.1254, 1.7198, -0.3162, 1.6847]
    np.testing.assert_allclose(model.site_scores(["GATTACAGGCAT"])[0], expected, atol=1e-4)

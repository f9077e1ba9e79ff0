"""Site scores: what they equal, and what they do not depend on."""

import numpy as np
import pytest
from scipy.special import logsumexp

import jaxhmm as jh
from jaxhmm.files import read_archive, write_archive
from jaxhmm.polya import tape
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
    assert (again.threshold, again.provenance) == (arabidopsis.threshold, arabidopsis.provenance)
    header, arrays = read_archive(path, "poly(A) model")
    for name, array in {"signal1": arrays["signal1"] * np.nan, "spacers": arrays["spacers"][1:]}.items():
        write_archive(path, header["kind"], header, arrays | {name: array})
        with pytest.raises(ValueError, match="not a complete"):
            jh.polya.load(path)

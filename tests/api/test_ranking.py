import numpy as np
import pytest

import cbns
from cbns import InputError

QUICKLY = {"steps": 30, "examples": 64, "draws": 20}


def test_a_ranking_has_the_refits_own_log_scores_and_paired_intervals(shapes_model, shapes):
    val, candidates = (
        shapes["val"][::2],
        {"as it is": {}, "crushed": {"prior": "normal:scale=1e-4", "guide": "mean-field"}},
    )
    ranking = shapes_model.rank(shapes["train"], candidates, priors="laplace", held_out=val, **QUICKLY)
    table = ranking.to_frame()
    for name, model in ranking.models.items():
        assert table.loc[name, "log_score"] == pytest.approx(model.predict(val, draws=20).log_score())
    assert table["log_score"].is_monotonic_decreasing and table["verdict"].iloc[0] == "best"
    assert table.loc["crushed", "verdict"] == "worse" and table.loc["crushed", "high"] < 0
    assert (
        np.isnan(table.loc["as it is", "elbo"])
        and table.loc["laplace", "elbo"] > table.loc["crushed", "elbo"]
    )
    assert ranking.best in repr(ranking) and "<table" in ranking._repr_html_()


@pytest.mark.parametrize("split", ["train", "val"])
def test_folds_score_each_question_once_with_networks_that_never_saw_it(shapes, monkeypatch, split):
    model = cbns.MLE(shapes.domain).fit(shapes["train"][::16], parser_steps=2, perception_steps=2)
    asked, stream, scored = shapes[split][:: 16 if split == "train" else 4], cbns.MLE.stream, []

    def watched(refit, unseen, **options):
        assert not refit._state.fitted.has_image(unseen).any()
        scored.extend(question.image for question in unseen)
        return stream(refit, unseen, **options)

    monkeypatch.setattr(cbns.MLE, "stream", watched)
    model.rank(asked, priors=["normal", "laplace"], guides="mean-field", folds=2, steps=1, draws=2)
    assert sorted(scored) == sorted(2 * [question.image for question in asked])


def test_a_mistake_is_refused_before_any_work(shapes_model, shapes):
    two, val = {"priors": ["normal", "laplace"]}, shapes["val"]
    for options, reason in [
        (two, "either held_out="),
        (two | {"folds": 1}, "folds must be a whole number from 2"),
        ({"priors": ["normal"], "held_out": val}, "at least two candidates"),
        ({"priors": ["normal", "gauss"], "held_out": val}, "gauss: unknown prior"),
        ({"candidates": ["normal"], "held_out": val}, "candidates is a dictionary"),
    ]:
        with pytest.raises(InputError, match=reason):
            shapes_model.rank(shapes["train"], **options)

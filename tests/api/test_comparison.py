import re
import shutil
from dataclasses import replace

import arviz
import pandas as pd
import pytest

import cbns
from cbns import InputError

HOSTILE = "=<script>alert(1)</script> $\\oops{$"


@pytest.fixture(scope="module")
def hurried(shapes, tmp_path_factory):
    """Two seeds of one method, which make many mistakes."""
    folder = tmp_path_factory.mktemp("hurried")
    for seed in (0, 1):
        cbns.CBNS(shapes.domain, guide="variational-dropout", device="cpu").fit(
            shapes["train"][::8],
            programs=6,
            seed=seed,
            parser_steps=5,
            perception_steps=5,
            out=folder / f"quick-{seed}",
        )
    return [folder / "quick-0", folder / "quick-1"]


@pytest.fixture(scope="module")
def results(shapes, shapes_run, prob_nmn_run, hurried):
    return {
        "CBNS": cbns.CBNS.load(shapes_run).predict(shapes["val"], draws=10),
        "Prob-NMN": cbns.ProbNMN.load(prob_nmn_run).predict(shapes["val"], draws=5),
        "hurried": [cbns.CBNS.load(run).predict(shapes["val"], draws=10) for run in hurried],
    }


def test_scores_are_the_means_of_what_evaluate_gives(results, hurried, shapes):
    table = cbns.compare(results).to_frame()
    assert list(table.index) == [*results, "majority", "question-only"]
    apart = [cbns.CBNS.load(run).evaluate(shapes["val"], draws=10) for run in hurried]
    row = table.loc["hurried"]
    for score in ("accuracy", "log_score", "brier", "calibration_error", "auroc"):
        assert row[score] == pytest.approx(sum(getattr(scores, score).value for scores in apart) / 2)
        assert row[f"{score}_low"] < row[score] < row[f"{score}_high"]
    assert (row.errors, row.abstained, row.seeds) == (
        sum(scores.errors for scores in apart) / 2,
        sum(scores.abstained for scores in apart) / 2,
        2,
    )
    assert row.accuracy_difference == pytest.approx(row.accuracy - table.accuracy["CBNS"])
    assert row.accuracy_difference_high < 0
    assert table.inconclusive["CBNS"] and not row.inconclusive
    assert table.accuracy["question-only"] == apart[0].baselines["question_only"].value
    assert table.accuracy_low["CBNS"] < 0.95  # 16 distinct questions prove no more


def test_a_result_does_not_differ_from_itself(results):
    twice = cbns.compare({"a": results["hurried"], "b": results["hurried"][::-1]})
    assert (twice.to_frame().loc["b"].filter(like="_difference") == 0).all()


def test_what_the_runs_were_given_is_shown(results):
    comparison = cbns.compare(results)
    given = comparison.conditions().T.to_dict("list")
    assert given["programs"] == ["42", "42", "6"]
    assert given["which programs"] == ["set 1", "set 1", "set 2, set 3"]
    assert given["draws"] == ["10", "5", "10"]
    assert given["prior"][1] == "none" and given["beta"] == ["n/a", "0.1", "n/a"]
    for shown in (repr(comparison), comparison._repr_html_()):
        assert "which programs" in shown and "Inconclusive" in shown and "worse" in shown


def test_the_verdict_comes_first_and_one_methods_own_settings_are_folded_away(results):
    comparison = cbns.compare(results)
    accuracy, (first, *_) = comparison.to_frame().accuracy, repr(comparison).splitlines()
    assert first.startswith("Which is more accurate? Undecided between CBNS")
    assert first.endswith(
        f"CBNS beats hurried, with {accuracy['CBNS']:.2%} against {accuracy['hurried']:.2%}."
    )
    assert "CBNS beats hurried" in repr(cbns.compare(dict(reversed(results.items())))).splitlines()[0]
    shown, folded = comparison._repr_html_().split("that only some of the methods have")
    assert "beta</th>" in folded and "beta</th>" not in shown and "beta" not in repr(comparison)


def test_only_questions_that_every_run_could_use_are_scored(clevr_model, clevr_folder, tmp_path):
    (clevr_folder / "images/val/CLEVR_val_000001.png").unlink()
    val = cbns.load(clevr_folder)["val"]
    both = {f"gold={gold}": clevr_model.predict(val, draws=4, gold_scenes=gold) for gold in (True, False)}
    page = cbns.compare(both).save(tmp_path / "report").read_text(encoding="utf-8")
    assert "Scored 9 clevr" in page and "Left out 3" in page and "gold scenes</th>" in page
    with pytest.raises(InputError, match=r"none of the 3 questions .* missing"):
        cbns.compare({name: result[3:6] for name, result in both.items()})


def test_different_questions_are_refused_with_the_reason(results, clevr_model, clevr):
    ours = results["CBNS"]
    for other, reason in [
        (ours[:10], "256 from .* and 10 from"),
        (ours[::-1], "row 0 is .* of image 0 .* in one, and .* of image 255"),
        (clevr_model.predict(clevr["val"][:1], draws=1), "the domains 'shapes' and 'clevr' differ"),
    ]:
        with pytest.raises(InputError, match=f"'a' and 'b' answered different questions.*{reason}"):
            cbns.compare({"a": ours, "b": other})


def test_what_is_no_named_result_is_refused(results, shapes_model):
    for given in ([results["CBNS"]], {}, {"a": []}, {"a": shapes_model}, {"majority": results["CBNS"]}):
        with pytest.raises(InputError):
            cbns.compare(given)


def test_the_report_stands_alone_and_a_users_text_stays_text(hurried, shapes, tmp_path):
    val = shapes["val"][::4]
    val = replace(val, questions=[replace(question, text=f"{HOSTILE} {question.text}") for question in val])
    result = cbns.CBNS.load(hurried[0]).predict(val, draws=4)
    comparison = cbns.compare({HOSTILE: result, "../b": result})
    page = comparison.save(tmp_path).read_text(encoding="utf-8")
    for html in (page, comparison._repr_html_(), result._repr_html_()):
        assert "<script" not in html and "=&lt;script&gt;alert(1)&lt;/script&gt; $\\oops{$" in html
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(re.findall(r"<article>\s*<img", page)) == 2 * 6
    assert all(source.startswith("data:image/") for source in sources)
    surest = result.to_frame().query("not correct").confidence.max()
    assert re.search(r"with confidence\s+([\d.]+)\.", page)[1] == f"{surest:.3f}"
    assert pd.read_csv(tmp_path / "table.csv").method[0] == f"'{HOSTILE}"
    assert arviz.from_netcdf(tmp_path / "b.nc").posterior_predictive["answer"].shape == (1, 4, len(val))


@pytest.mark.slow
def test_the_command_groups_seeds_and_replaces_only_its_own_files(
    cli, refusal, hurried, shapes_run, shapes_folder, tmp_path
):
    out, good = tmp_path / "out", shutil.copytree(shapes_run, tmp_path / "good")
    on_val = ("--data", shapes_folder, "--split", "val", "--draws", 2, "--out", out)
    assert str(out / "report.html") in cli("compare", hurried[0], good, hurried[1], *on_val)
    table = pd.read_csv(out / "table.csv", index_col=0)
    assert table.seeds.to_dict() == {"quick": 2, "good": 1, "majority": 1, "question-only": 1}
    assert {path.stem for path in out.glob("*.nc")} == {"quick-seed-0", "quick-seed-1", "good"}

    (out / "mine.nc").write_text("kept")
    cli("compare", good, good, *on_val)
    assert len(list(out.glob("*.nc"))) == 3 and not list(out.glob("quick*")) and (out / "mine.nc").exists()
    (out / "report.html").write_text("mine")
    assert "report.html: not from an earlier comparison" in refusal("compare", good, *on_val)

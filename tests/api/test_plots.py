from cbns.analysis.plots import Figure

BROKEN_MATHEMATICS = r"is $\nonsense{ <b>red</b>$"


def test_a_figure_shows_itself_and_takes_text_as_it_is():
    figure = Figure(3, 3)
    axes = figure.subplots()
    axes.barh([BROKEN_MATHEMATICS], [100], label=BROKEN_MATHEMATICS, log=True)
    axes.set_title(BROKEN_MATHEMATICS)
    axes.legend()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert axes.get_yticklabels()[0].get_text() == BROKEN_MATHEMATICS
    assert all(label.get_parse_math() for label in axes.get_xticklabels())

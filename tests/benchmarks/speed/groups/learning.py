"""Fitting a synthetic history. lifelines fits separate Weibull curves without interval censoring."""

from functools import partial

from lifelines import WeibullFitter

from benchmarks.speed.inputs import draw_planted_history
from benchmarks.speed.timing import Case
from perishable import Freshness, backtest, report

SIZES, UNIT = (2_000, 15_000), "rows"
CONCEPT, MIN_CHANGES = ["subject", "predicate"], 5


def fit_weibulls(history, by):
    episodes = history[history.value != history.groupby(CONCEPT).value.shift()]
    end = episodes.groupby(CONCEPT).time.shift(-1)
    days = (end.fillna(history.time.max()) - episodes.time).dt.total_seconds() / 86_400
    episodes = episodes.assign(days=days, ended=end.notna())[days > 0]
    for level in by:
        for _, group in episodes.groupby(level):
            if group.ended.sum() >= MIN_CHANGES:
                WeibullFitter().fit(group.days, group.ended)


def generate_cases(size):
    def make_history():
        return draw_planted_history(size).history

    peers = {
        "lifelines, by predicate": partial(fit_weibulls, by=["predicate"]),
        "lifelines, also by context and subject": partial(
            fit_weibulls, by=["predicate", "context", "subject"]
        ),
    }
    yield Case("`fit`", make_history, Freshness.fit, peers)
    yield Case(
        "`fit` of a CSV file",
        lambda: make_history().to_csv("rows.csv", index=False),
        lambda _: Freshness.fit("rows.csv"),
    )
    yield Case("`backtest`", make_history, backtest)
    yield Case(
        "`report`",
        lambda: Freshness.fit(make_history()),
        lambda freshness: report(freshness, "page.html"),
        cold=True,
    )

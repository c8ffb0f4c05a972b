"""Fit the prior of `perishable.survival.passages` and print its constants.

Usage: python scripts/fit_passage_prior.py REVISIONS_JSONL_XZ...

Each file is one corpus, with a line `{"source", "time", "content"}` for each revision of a document and null
content for a deletion. The shipped constants come from the git histories of the documentation of
Homebrew/brew and mkdocs/mkdocs (BSD-2-Clause) and of alphagov/gds-way (MIT, Crown copyright).
"""

import sys
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from semantic_text_splitter import MarkdownSplitter

from perishable.history.files import CHUNK_LENGTH
from perishable.survival.passage_episodes import PassageTracker
from perishable.survival.passage_fitting import YEAR, build_cases
from perishable.text.duplicates import Revision

FOLLOW_UP_YEARS = 6
ANSWER_LENGTH = 250  # characters: about two sentences


def read_cases(path, chunk_length):
    """Return a case for each passage of the corpus at each quarter, weighted so that the corpus counts 1."""
    revisions, end, splitter = defaultdict(list), 0, MarkdownSplitter(chunk_length)
    for row in pd.read_json(path, lines=True, dtype=False).fillna("").itertuples():
        time = pd.Timestamp(row.time).timestamp()
        revisions[row.source].append(Revision(row.source, time, splitter.chunks(row.content)))
        end = max(end, time)
    episodes = PassageTracker(dict(enumerate(revisions.values()))).episodes
    cases = build_cases(episodes, np.arange(episodes[0].start, end, YEAR / 4), end, FOLLOW_UP_YEARS * YEAR)
    return pd.DataFrame(cases._asdict()).assign(weight=1 / len(cases.episode))


def fit_weibull(cases):
    """Return the maximum likelihood `(log hazard at one year, shape, length slope)`."""
    log_years = np.log(cases.years)

    def compute_loss(parameters):
        intercept, shape, slope = parameters
        log_hazard = intercept + slope * cases.log_length + shape * log_years
        return cases.weight @ (np.exp(log_hazard) - cases.is_changed * (log_hazard + np.log(shape)))

    return minimize(compute_loss, [-1, 1, 0], bounds=[(None, None), (0.1, 5), (None, None)]).x


if __name__ == "__main__":
    corpora = {path: read_cases(path, CHUNK_LENGTH) for path in sys.argv[1:]}
    for path, cases in corpora.items():
        print(f"# {path}: {len(cases):,} cases, {fit_weibull(cases).round(2)}")
    intercept, shape, slope = fit_weibull(pd.concat(corpora.values(), ignore_index=True))
    print(f"PRIOR_LOG_HAZARD = {intercept:.2f}\nPRIOR_SHAPE = {shape:.2f}\nLENGTH_SLOPE = {slope:.2f}")
    # The log ratio of the observed changes of short spans to those that the prior expects of a chunk.
    answers = pd.concat(read_cases(path, ANSWER_LENGTH) for path in corpora)
    answers = answers[answers.log_length > answers.log_length.min()]  # the shortest are mostly headings
    expected = answers.weight @ (np.exp(intercept) * answers.years**shape)
    print(f"ANSWER_EFFECT = {np.log(answers.weight @ answers.is_changed / expected):.2f}")

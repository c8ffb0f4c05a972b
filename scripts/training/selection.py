"""Fits the relevance and pair models, and prints their cross-validated figures."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

from perishable.embedders.pretrained import EMBEDDING_SIZE
from perishable.text.linking import MIN_LINK_PROBABILITY
from perishable.text.questions import parse_question
from perishable.text.relevance import MAX_EXCERPT_LENGTH, compute_prior_features, score_candidates
from perishable.text.selection import REORDER_PROBABILITY, SUPERSEDE_PROBABILITY, find_version_pairs
from training.linear import (
    fit_listwise,
    fit_logistic_regression,
    fit_perceptrons,
    predict,
    predict_out_of_fold,
)
from training.stories import REPLACES, UNRELATED, Example

FOLD_COUNT = 3
FILTER_RECALL = 0.98
RERANKED_COUNT = 8


def fit_relevance_weights(searches, models):
    """Return the weights of the prior features, alone and in units of the reranker's logit."""
    priors = []
    for search in searches:
        features, matches = compute_prior_features(search.candidates, search.question, search.period)
        # An outdated version is as relevant as the current one; telling them apart is the pair model's task.
        rows = [
            row for row, item in enumerate(search.candidates) if item not in search.outdated or search.period
        ]
        is_relevant = np.array([search.candidates[row] in search.relevant for row in rows])
        if is_relevant.any() and not matches.any():
            priors.append((search, [search.candidates[row] for row in rows], features[rows], is_relevant))
    shortlist = fit_listwise([item[2:] for item in priors])
    undated_lists, dated_lists = [], []
    for search, candidates, features, is_relevant in priors:
        rows = np.argsort(-features @ shortlist)[:RERANKED_COUNT]
        if is_relevant[rows].any():
            excerpts = [candidates[row].get_excerpt(MAX_EXCERPT_LENGTH) for row in rows]
            logits = models.score_relevance([(search.question.text, excerpt) for excerpt in excerpts])
            lists = dated_lists if search.period else undated_lists
            lists.append((np.column_stack([logits, features[rows]]), is_relevant[rows]))
    # The reranker is far less reliable on questions that name a period, so those have their own scale.
    topical = fit_listwise([(features[:, :4], mask) for features, mask in undated_lists])
    topical /= topical[0]
    temporal = fit_listwise(
        [
            (np.column_stack([features[:, :4] @ topical, features[:, 4:]]), mask)
            for features, mask in dated_lists
        ]
    )
    relevance = [*topical[1:], *temporal[1:] / temporal[0]]
    print(f"Weights of the shortlist: {shortlist.round(2)}; in logits: {np.round(relevance, 2)}")
    return {"shortlist": np.append(shortlist, 0), "relevance": np.append(relevance, 0)}


def generate_search_examples(searches, classifier):
    """Yield the pairs that the product would compare in `searches`, where the labels decide them."""
    for search in searches:
        score_candidates(search.candidates, search.question, search.period, classifier.models)
        for pair in find_version_pairs(search.candidates, search.question, classifier):
            if pair.only_reorders:
                continue
            if pair.older in search.outdated and pair.newer in search.relevant:
                relation, kind = REPLACES, "replaces"
            elif pair.older in search.relevant:
                relation, kind = UNRELATED, "adds"
            else:
                continue
            if len(set(pair.sentences)) == 2:
                yield Example(
                    *pair.sentences, relation, search.question.text, search.source, kind, search.group
                )


def fit_filter_weights(examples, classifier):
    """Return the weights of a filter that passes `FILTER_RECALL` of the related pairs."""
    features = classifier.compute_overlap_features([example[:2] for example in examples])
    is_related = np.array([example.relation != UNRELATED for example in examples])
    weights = fit_logistic_regression(features, is_related, 10)
    weights[-1] -= np.quantile(predict(weights, features)[is_related], 1 - FILTER_RECALL)
    return {f"{classifier.models.name}_filter": weights}


def fit_pair_weights(examples, classifier):
    """Return the weights of the relation classifier and of the question-conditioned model."""
    table = pd.DataFrame(examples)
    features = classifier.compute_relation_features([example[:2] for example in examples])
    labels, folds = table.relation.to_numpy(), table.group.to_numpy() % FOLD_COUNT

    dense_start = features.shape[1] % EMBEDDING_SIZE

    def predict_logits(rows):
        hidden, output = fit_perceptrons(features[rows], labels[rows], dense_start)
        return predict(output, np.maximum(predict(hidden, features), 0))

    # The second model is fitted on out-of-fold logits, which are as noisy as those of unseen pairs.
    logits = predict_out_of_fold(predict_logits, folds)
    table["linked"] = 1 - softmax(logits, axis=1)[:, UNRELATED] >= MIN_LINK_PROBABILITY
    asked = table[table.question.notna()]
    question_features = np.vstack(
        [
            classifier.compute_question_features(
                parse_question(row.question), [(row.older, row.newer)], logits[[row.Index]]
            )
            for row in asked.itertuples()
        ]
    )
    is_replaced = (asked.relation == REPLACES).to_numpy()

    def fit_question(rows):
        return fit_logistic_regression(question_features[rows], is_replaced[rows], 1.0)

    sources = pd.factorize(asked.source)[0]
    probabilities = expit(
        predict_out_of_fold(lambda rows: predict(fit_question(rows), question_features), sources)
    )
    table.loc[asked.index, "reordered"] = 1.0 * (probabilities >= REORDER_PROBABILITY)
    table.loc[asked.index, "superseded"] = 1.0 * (probabilities >= SUPERSEDE_PROBABILITY)
    groups = table.groupby(["source", "kind"])
    print(f"{classifier.models.name}: `linked` by {FOLD_COUNT} folds; the last model without each source")
    print(
        groups[["linked", "reordered", "superseded"]].mean().round(3).assign(pairs=groups.size()).to_string()
    )
    print(
        pd.Series(is_replaced)
        .groupby(np.digitize(probabilities, [0.1, 0.35, 0.5, 0.7, 0.9]))
        .agg(["mean", "size"])
    )
    name = classifier.models.name
    hidden, output = fit_perceptrons(features, labels, dense_start)
    return {
        f"{name}_hidden": hidden,
        f"{name}_relation": output,
        f"{name}_question": fit_question(slice(None)),
    }


def fit_multilingual_half_life(texts, english, multilingual):
    """Return a linear map from multilingual embeddings to the English model's scores of the same `texts`."""
    vectors = [encoding.vector for encoding in multilingual.encode(texts)]
    model = Ridge(0.3).fit(vectors, [encoding.half_life_scores for encoding in english.encode(texts)])
    return {"multilingual_half_life": np.vstack([model.coef_.T, model.intercept_])}

"""Small models as weight arrays whose last row is the bias."""

import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier


def standardize(features):
    """Return z-scores, and a function that converts weights and a bias fitted on them to the raw scale."""
    mean, deviation = features.mean(axis=0), features.std(axis=0) + 0.01

    def unscale(weights, bias):
        weights = (weights.T / deviation).T
        return np.concatenate([weights, [bias - mean @ weights]]).astype(np.float32)

    return (features - mean) / deviation, unscale


def fit_logistic_regression(features, labels, penalty, sample_weights=None):
    standardized, unscale = standardize(features)
    model = LogisticRegression(alpha=penalty, max_iter=500, tol=1e-3)
    model.fit(standardized.astype(np.float32), labels, sample_weights)
    return unscale(model.coef_.T.squeeze(), model.intercept_.squeeze())


def fit_perceptrons(features, labels, dense_start):
    """Return the hidden and output weights of an average of small networks, as one wider network.

    The features before column `dense_start` are few and informative, so they are penalized less.
    """
    standardized, unscale = standardize(features)
    scales = np.where(np.arange(features.shape[1]) < dense_start, 3, 0.7).astype(np.float32)
    networks = [
        MLPClassifier([32], alpha=1.5, batch_size=64, max_iter=14, random_state=seed) for seed in range(3)
    ]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # it stops early on purpose
        for network in networks:
            network.fit(standardized.astype(np.float32) * scales, labels)
    hidden, output = zip(*(network.coefs_ for network in networks), strict=True)
    hidden_bias, output_bias = zip(*(network.intercepts_ for network in networks), strict=True)
    return (
        unscale(np.hstack(hidden) * scales[:, None], np.hstack(hidden_bias)),
        np.vstack([*output, sum(output_bias)]) / len(networks),
    )


def fit_listwise(lists, penalty=0.5):
    """Return the weights that maximize the softmax of the relevant rows in (features, mask) `lists`."""

    def compute_loss(weights):
        loss, gradient = penalty * weights @ weights, 2 * penalty * weights
        for features, is_relevant in lists:
            scores = features @ weights
            loss += logsumexp(scores) - logsumexp(scores[is_relevant])
            gradient += softmax(scores) @ features - softmax(scores[is_relevant]) @ features[is_relevant]
        return loss, gradient

    return minimize(compute_loss, np.zeros(lists[0][0].shape[1]), jac=True).x


def predict(weights, features):
    return features @ weights[:-1] + weights[-1]


def predict_out_of_fold(fit_predict, folds):
    """Return each row's prediction by `fit_predict(training_mask)`, which predicts all rows."""
    predictions = {fold: fit_predict(folds != fold) for fold in np.unique(folds)}
    return np.array([predictions[fold][row] for row, fold in enumerate(folds)])

"""A disk cache for the outputs of the pretrained models, which take most of the training time."""

import json
import sqlite3

import numpy as np

from perishable.embedders.pretrained import PretrainedModel


def cache_model_outputs(path):
    """Make every `PretrainedModel` keep its outputs in the SQLite file at `path`."""
    connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
    connection.execute("pragma journal_mode = wal")
    connection.execute("create table if not exists outputs (key text primary key, vector blob)")
    compute_outputs = PretrainedModel.compute_outputs

    def compute_cached_outputs(model, inputs):
        keys = [json.dumps([model.source, model.layers, item]) for item in inputs]
        rows = {
            key: connection.execute("select vector from outputs where key = ?", (key,)).fetchone()
            for key in keys
        }
        if missing := {key: item for key, item in zip(keys, inputs, strict=True) if rows[key] is None}:
            outputs = compute_outputs(model, list(missing.values()))
            rows |= {key: (output.tobytes(),) for key, output in zip(missing, outputs, strict=True)}
            with connection:
                connection.executemany(
                    "replace into outputs values (?, ?)", [(key, *rows[key]) for key in missing]
                )
        return np.array([np.frombuffer(rows[key][0], np.float32) for key in keys])

    PretrainedModel.compute_outputs = compute_cached_outputs

"""chronofy, if it is installed. It asks for NumPy 1, so no extra can name it."""

from datetime import datetime
from importlib.util import find_spec

from benchmarks.speed.inputs import NOW

if INSTALLED := find_spec("chronofy") is not None:
    from chronofy import (
        ExponentialDecay,
        ReasoningStep,
        ReasoningTrace,
        STLVerifier,
        TemporalFact,
        TemporalScorer,
    )

    DECAY = ExponentialDecay(default_beta=0.005)


def as_chronofy_peer(call):
    return {"chronofy": call} if INSTALLED else {}


def to_temporal_fact(fact):
    time = datetime.fromisoformat(fact["time"])
    return TemporalFact(content=fact["value"], timestamp=time, fact_type=fact["predicate"])


def compute_decay(rows):
    return DECAY.compute_batch(list(map(to_temporal_fact, rows)), NOW)


def rank_facts(rows, scores, count):
    return TemporalScorer(DECAY).rank(list(map(to_temporal_fact, rows)), scores, NOW, count)


def verify_facts(rows):
    steps = [
        ReasoningStep(step_index=step, content="A step.", facts_used=[to_temporal_fact(fact)])
        for step, fact in enumerate(rows)
    ]
    return STLVerifier(DECAY).verify(ReasoningTrace(steps=steps, query_time=NOW))

"""Selection of each fact's survival curve: hand-set, learned or default."""

from collections.abc import Callable, Mapping

import numpy as np

from perishable.curves import FAMILIES, Curve
from perishable.evidence.state import HAND_SET, LEARNED, TEXT, UNRATED, FactState
from perishable.evidence.supersession import SupersessionState
from perishable.facts.arrays import Bools, Ints, find_key_indices
from perishable.facts.table import FactTable
from perishable.facts.values import Scalar, hash_name
from perishable.survival import ShelfLifeModel
from perishable.survival.predictor import Prediction


class CurveSelector:
    """Selects the predicate's hand-set curve, else its learned one, the default, or the pooled prior."""

    def __init__(self, curves: Mapping[str, Curve], default: Curve | None) -> None:
        self._has_default = default is not None
        names = sorted(curves, key=hash_name)
        self._predicates = np.array([hash_name(name) for name in names], np.int64)
        table = [*(curves[name] for name in names), *filter(None, [default])]
        self._families = np.array([FAMILIES.index(type(curve)) for curve in table], np.int64)
        self._scale_days = np.array([curve.days for curve in table])
        self._shapes = np.array([curve.shape for curve in table])

    def select_curves(
        self, facts: FactTable, state: SupersessionState, model: ShelfLifeModel | None
    ) -> FactState:
        """Return a state in which only the columns of the curve are set. An unrated curve stays at 1."""
        predicates = facts.get_ids("predicate")
        basis, family = np.zeros((2, len(facts)), np.int64)
        columns = np.zeros((len(Prediction._fields), len(facts)))
        rates = FactState(basis=basis, family=family, **dict(zip(Prediction._fields, columns, strict=True)))
        rates.scale_days[:], rates.shape[:] = np.inf, 1
        if len(self._predicates):
            indices, found = find_key_indices(self._predicates, predicates)
            self._assign_hand_set(rates, found, indices[found])
        if model is not None and model.has_known_predicates:
            is_learned = model.is_known(predicates) & ((predicates | facts.get_ids("concept")) != 0)
            if not self._has_default:
                is_learned |= predicates != 0
            if np.count_nonzero(mask := is_learned & (rates.basis == UNRATED)):
                prediction = model.predict(state.timeline, state.confirming[mask], state.confirmed[mask])
                rates.basis[mask] = LEARNED
                columns[:, mask] = prediction
        if self._has_default:
            self._assign_hand_set(rates, rates.basis == UNRATED, -1)
        return rates

    def _assign_hand_set(self, rates: FactState, mask: Bools, indices: Ints | int) -> None:
        rates.basis[mask], rates.family[mask] = HAND_SET, self._families[indices]
        rates.scale_days[mask], rates.shape[mask] = self._scale_days[indices], self._shapes[indices]


def assign_text_curves(
    facts: FactTable, rates: FactState, estimate: Callable[[str], tuple[float, bool]]
) -> None:
    """Rate the unrated keyed facts by their text. `estimate` returns `(half_life_days, is_learned)`."""
    is_keyed = (facts.get_ids("predicate") != 0) & (facts.get_ids("concept") != 0)
    for row in np.flatnonzero((rates.basis == UNRATED) & is_keyed & facts.get_scalars("text").astype(bool)):
        half_life, is_learned = estimate(str(facts.get_scalars("text")[row]))
        if not np.isnan(half_life):
            rates.basis[row], rates.scale_days[row] = LEARNED if is_learned else TEXT, half_life / np.log(2)


def format_unrated_hint(predicate: Scalar) -> str:
    """Return the settings that would give a fact with this `predicate` a curve."""
    if predicate is None:
        return (
            "A hit has no shelf life, because it has no predicate and its source is not a document. "
            "Set default_half_life, or text=TextModel() for notes and chat turns."
        )
    return (
        f"{predicate!r:.80} has no shelf life. Add it to half_lives, set default_half_life, "
        "or learn it with Freshness.fit."
    )

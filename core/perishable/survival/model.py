"""The fitted model: prediction, summaries, erasure and serialization."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_type_hints

import numpy as np

from perishable.curves import MAX_TRUSTED_INTERVAL_RATIO, Z_90
from perishable.embedders import Embedder
from perishable.errors import InputError
from perishable.facts.arrays import Array, Floats, Ints
from perishable.facts.timeline import ChangeRules, Timeline
from perishable.survival.parameters import SD_ACROSS_KINDS, Lookup, ModelParameters, compute_pooled_rates
from perishable.survival.predictor import Prediction, Predictor

if TYPE_CHECKING:
    import pandas as pd

MIN_TRUSTED_CHANGES = 3
SURFACE_SLOPE_SD = 5.0
_TABLE_NAMES = ("profiles", "rates", "effects", "provenance", "lifetimes")
# A column is saved under "table.column", except for these.
_ARRAY_KEYS = {
    "profiles.exposure_days": "profiles.watched_days",
    "profiles.max_scale_days": "profiles.longest_days",
    "rates.max_recurrence": "rates.ceiling",
    "provenance.key": "owners.key",
    "provenance.subject": "owners.subject",
}


class ShelfLifeModel(ModelParameters):
    """A hierarchical Weibull model of how long each predicate's values last."""

    def predict(self, timeline: Timeline, rows: Ints, confirmed: Floats) -> Prediction:
        """Return each fact's curve, given its last confirming row and time. Requires a known predicate."""
        return self._predictor.predict(timeline, rows, confirmed)

    def summary(self) -> pd.DataFrame:
        """Return one row per predicate, in ascending order of half-life."""
        import pandas as pd

        profiles, is_known = self.profiles, self.profiles.known
        tau, kappa, sd = np.full((3, len(profiles)), np.nan)
        if self.has_known_predicates:
            pooled = compute_pooled_rates(profiles.take(is_known), self.rates.take(is_known), SD_ACROSS_KINDS)
            fitted_tau = np.minimum(np.exp(profiles.log_tau), profiles.max_scale_days)
            tau = np.where(is_known, fitted_tau, np.exp(pooled.log_typical_days))
            kappa = np.where(is_known, np.exp(profiles.log_kappa), 1.0)
            sd = np.where(is_known, profiles.log_half_life_sd, np.sqrt(pooled.variance))
        half_life, interval_factor = tau * np.log(2) ** (1 / kappa), np.exp(Z_90 * sd)
        _, frequency, *_ = self.rates.schedule.T
        has_few_changes = (profiles.changes < MIN_TRUSTED_CHANGES) & (profiles.rows > 0)
        columns = {
            "kind": profiles.kind,
            "tau_days": tau,
            "kappa": kappa,
            "half_life_days": half_life,
            "half_life_low": half_life / interval_factor,
            "half_life_high": half_life * interval_factor,
            "too_wide": (interval_factor**2 > MAX_TRUSTED_INTERVAL_RATIO) | has_few_changes,
            "known": is_known,
            "velocity": profiles.velocity,
            "volatility": profiles.volatility,
            "rows": profiles.rows,
            "subjects": profiles.subjects,
            "changes": profiles.changes,
            "tolerance": self.rules.get_tolerances(profiles.id),
            "multi_valued": self.rules.is_multi_valued(profiles.id),
            "floor_days": np.where(profiles.floor_days > 0, profiles.floor_days, np.nan),
            "ou_beta": profiles.ou_beta,
            "period_days": 1 / np.where(frequency > 0, frequency, np.nan),
        }
        index = pd.Index(profiles.get_labels(), name="predicate")
        return pd.DataFrame(columns, index).sort_values("half_life_days")

    def surface(self, velocity: Floats, volatility: Floats) -> Floats:
        """Return tau in days across predicates: one row per `volatility`, one column per `velocity`.

        The surface is the ridge regression log(tau) = a + b log(velocity) + c volatility
        + d log(velocity) volatility.
        """
        from sklearn.linear_model import Ridge

        profiles = self.profiles.take(self.profiles.velocity > 0)
        if not len(profiles):
            return np.full((len(volatility), len(velocity)), np.exp(self.profiles.log_tau.mean()))

        def build_features(velocity: Floats, volatility: Floats) -> Floats:
            return np.stack([np.log(velocity), volatility, np.log(velocity) * volatility], axis=-1)

        features = build_features(profiles.velocity, profiles.volatility)
        weights = 1 / (profiles.log_tau_sd**2 + 0.25)
        ridge = Ridge(SURFACE_SLOPE_SD**-2).fit(features, profiles.log_tau, weights)
        grid = build_features(*np.meshgrid(velocity, volatility))
        return np.asarray(np.exp(ridge.intercept_ + grid @ ridge.coef_))

    def spells(self) -> pd.DataFrame:
        """Return the fitted episodes: `predicate`, `kind`, and the `lower` and `upper` duration in days.

        The bounds are equal in a change log, and `upper` is infinite for a right-censored episode.
        A predicate with more than 2,000 episodes is represented by a random sample.
        """
        import pandas as pd

        profiles, lifetimes = self.profiles, self.lifetimes
        predicates = pd.DataFrame({"predicate": profiles.get_labels(), "kind": profiles.kind}, profiles.id)
        episodes = predicates.loc[lifetimes.predicate].reset_index(drop=True)
        return episodes.assign(lower=lifetimes.lower, upper=lifetimes.upper)

    def drop_subjects(self, subject_ids: Iterable[int]) -> ShelfLifeModel:
        """Return a copy without these subjects and the values, contexts and predicates unique to them."""
        erased_ids = np.fromiter(subject_ids, np.int64)
        provenance = self.provenance.take(~np.isin(self.provenance.subject, erased_ids))
        orphan_keys = np.setdiff1d(self.provenance.key, provenance.key)
        is_kept, orphans = ~np.isin(self.profiles.id, orphan_keys), set(orphan_keys.tolist())
        tolerances = {key: value for key, value in self.rules.tolerances.items() if key not in orphans}
        return replace(
            self,
            profiles=self.profiles.take(is_kept),
            rates=self.rates.take(is_kept),
            name_vectors=self.name_vectors[is_kept],
            effects=self.effects.take(~np.isin(self.effects.key, orphan_keys)),
            provenance=provenance,
            lifetimes=self.lifetimes.take(~np.isin(self.lifetimes.subject, erased_ids)),
            rules=ChangeRules(tolerances, self.rules.multi_valued - orphans),
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return the model as numeric and string arrays, which NumPy saves without pickle."""
        table_arrays = {
            _get_array_key(name, column_name): column
            for name in _TABLE_NAMES
            for column_name, column in getattr(self, name).get_columns().items()
        }
        return table_arrays | {
            "lookups": np.array(self.lookups, np.int64).reshape(-1, 2),
            "covariate_range": self.covariate_range,
            "name_vectors": self.name_vectors,
            "tolerant": np.array(list(self.rules.tolerances), np.int64),
            "tolerances": np.array(list(self.rules.tolerances.values()), float),
            "multi_valued": np.array(sorted(self.rules.multi_valued), np.int64),
            "levels": np.array(self.levels, str),
            "log_end": np.array([] if self.log_end is None else [self.log_end], float),
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], embedder: Embedder | None = None) -> ShelfLifeModel:
        """Rebuild a model from the result of `to_arrays`. Raises `InputError` if an array is missing."""

        def read_table(name: str) -> Any:
            table_type = get_type_hints(ModelParameters)[name]
            return table_type(*(arrays[_get_array_key(name, column.name)] for column in fields(table_type)))

        try:
            # Format 1 has no bulk events.
            count = len(arrays["profiles.id"])
            arrays = {
                "profiles.event_size": np.zeros(count),
                "rates.schedule": np.zeros((count, 4)),
                **arrays,
            }
            tolerances = dict(zip(arrays["tolerant"].tolist(), arrays["tolerances"].tolist(), strict=True))
            return ShelfLifeModel(
                **{name: read_table(name) for name in _TABLE_NAMES},
                lookups=tuple(Lookup(*lookup) for lookup in arrays["lookups"].tolist()),
                covariate_range=arrays["covariate_range"],
                name_vectors=arrays["name_vectors"],
                rules=ChangeRules(tolerances, frozenset(arrays["multi_valued"].tolist())),
                levels=tuple(arrays["levels"].tolist()),
                log_end=next(iter(arrays["log_end"].tolist()), None),
                embedder=embedder,
            )
        except KeyError as error:
            raise InputError(f"The saved model lacks the array {error}. Fit and save it again.") from error

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self)


def _get_array_key(table_name: str, column_name: str) -> str:
    return _ARRAY_KEYS.get(key := f"{table_name}.{column_name}", key)

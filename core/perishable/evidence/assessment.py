"""The states of many facts as columns, and their validity and status."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perishable.evidence.settings import Settings
from perishable.evidence.stages import PassageLinks
from perishable.evidence.state import FactState, compute_status, evaluate_state
from perishable.evidence.supersession import SupersessionState
from perishable.facts.arrays import Floats, Ints
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY

_MAX_SPANS = np.array([DAY, 32 * DAY])  # of an exact time, and of a month


@dataclass
class Assessment:
    """Facts and their `state`. Each array has one entry per fact, and is evaluated on first use."""

    facts: FactTable
    state: FactState
    links: PassageLinks | None

    @cached_property
    def _evaluation(self) -> tuple[Floats, Floats, Floats, Ints]:
        return evaluate_state(self.state, self.state.at)

    @property
    def age_days(self) -> Floats:
        return self._evaluation[0]

    @property
    def validity(self) -> Floats:
        return self._evaluation[1]

    @property
    def forecast(self) -> Floats:
        return self._evaluation[2]

    @property
    def status(self) -> Ints:
        return self._evaluation[3]


def build_state(
    settings: Settings,
    facts: FactTable,
    supersession: SupersessionState,
    rates: FactState,
    at: Floats,
    horizon: Floats,
) -> FactState:
    """Complete `rates`, the curves of `facts`. A fact dated after `horizon` is future."""
    is_confirmed, concept = ~np.isnan(supersession.confirmed), facts.get_ids("concept")
    times = facts.get_numbers("time")
    versions = supersession.timeline.version
    return rates._replace(
        concept=concept,
        group=np.where(
            concept, concept + facts.get_value_ids() * supersession.multi_valued, supersession.rows
        ),
        version=versions[supersession.rows],
        latest_version=versions[supersession.latest],
        status=compute_status(times > horizon, supersession.superseded, rates.basis, is_confirmed),
        precision=_MAX_SPANS.searchsorted(supersession.span),
        is_confirmed=is_confirmed,
        at=at,
        time=np.fmax(times, -np.inf),
        confirmed=np.where(is_confirmed, supersession.confirmed, at - settings.undated_age.total_seconds()),
        until=supersession.until,
        reliability=facts.get_numbers("reliability"),
        threshold=settings.thresholds.get_array(facts.get_ids("predicate")),
        replacement_probability=np.zeros(len(facts)),
    )

"""`Evidence`: a fact with its validity and status at one time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any

from perishable.curves import FAMILIES, MAX_TRUSTED_INTERVAL_RATIO, Z_90, Curve, Exponential
from perishable.evidence.state import STATUSES, FactState, Precision, Status, evaluate_state
from perishable.facts.table import Fact
from perishable.facts.timestamps import to_timedelta
from perishable.facts.values import Scalar, to_name, to_scalar
from perishable.text.passages import Basis

METADATA_KEY = "freshness"
LABEL_KEY = "freshness_label"  # a top-level key, because prompt templates take flat keys only
NO_SCOPE = Fact()
_DAY = timedelta(days=1)
_ISO_LENGTHS = {None: len("2026-08-31"), "month": len("2026-08"), "year": len("2026")}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A fact and its assessment at one time. Immutable.

    Attributes:
        fact: The fact as given, with the standard field names beside the user's.
        validity: The probability that it is unchanged since its last confirmation, times `reliability`.
        status: "future", "superseded", "expired", "unrated", "undated", "current" or "stale".
        forecast: The probability that a new observation has the same value, unchanged or recurring.
        reliability: The reliability of its source, from 0 to 1.
        age: The time since `confirmed`.
        confirmed: The time of its last confirmation, or None if it is undated.
        precision: "year" or "month" if `confirmed` is known no more precisely.
        until: The time at which it expires or was deleted, if known.
        at: The time that it was assessed for. `present` is whether that was the clock's time.
        live: Whether that clock is the system's, so that `aged_to` applies.
        curve: Its survival curve, or None if it is unrated.
        basis: The source of `curve`: "hand-set", "learned", "text" or "prior".
        spread: The standard deviation of the log of its half-life.
        threshold: The minimum validity of a current fact.
        scope: The fact's values for the scope keys.
        replaced: The values, among the other hits, that it superseded.
        replaced_by: The value or sentence that replaces it, if that is among the facts assessed with it.
            A value that only the history holds is not named, because it has not passed the user's filter.
        replacement_probability: The probability that `replaced_by` replaces an unkeyed text.
        conflicts: Other values that its single-valued concept has at the same time, among those facts.
        capped: Whether the store may hold a newer version that the search could not look up.
        premises: Other evidence that an answer depends on if it uses this one, such as a path's other hops.
    """

    fact: Fact
    validity: float
    status: Status
    forecast: float
    reliability: float
    age: timedelta
    confirmed: datetime | None
    at: datetime
    present: bool
    curve: Curve | None
    basis: Basis | None
    threshold: float
    live: bool = False
    precision: Precision | None = None
    until: datetime | None = None
    spread: float = 0.0
    scope: Mapping[str, Scalar] = field(default_factory=Fact)
    replaced: tuple[Scalar, ...] = ()
    replaced_by: Scalar = None
    replacement_probability: float = 0.0
    conflicts: tuple[Scalar, ...] = ()
    capped: bool = False
    premises: tuple[Evidence, ...] = ()
    known_keys: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @staticmethod
    def from_fields(values: dict[str, Any]) -> Evidence:
        """Take ownership of a dict with every field. This is five times as fast as the constructor."""
        evidence = object.__new__(Evidence)
        object.__setattr__(evidence, "__dict__", values)
        return evidence

    @staticmethod
    def create_lazy(get_fields: Callable[[int], dict[str, Any]], count: int) -> list[Evidence]:
        """Return `count` instances, each of which calls `get_fields(index)` when it is first read."""
        instances = list(map(object.__new__, [Evidence] * count))
        sources = zip(repeat(get_fields), range(count))
        list(map(object.__setattr__, instances, repeat("_source"), sources, strict=False))
        return instances

    def __getstate__(self) -> dict[str, Any]:
        if source := vars(self).get("_source"):
            object.__setattr__(self, "__dict__", source[0](source[1]))
        return vars(self)

    if not TYPE_CHECKING:  # a type checker would accept every attribute name

        def __getattr__(self, name):
            if name in self.__dataclass_fields__:
                return self.__getstate__()[name]
            raise AttributeError(f"'Evidence' object has no attribute {name!r}")

    @property
    def half_life(self) -> timedelta | None:
        """The age at which `curve` falls to 0.5. None if the fact never expires or is unrated."""
        return to_timedelta(self.curve.days_until(0.5)) if self.curve else None

    @property
    def half_life_interval(self) -> tuple[timedelta | None, timedelta | None]:
        """The 90% interval of `half_life`."""
        days = self.curve.days_until(0.5) if self.curve else math.inf
        return to_timedelta(days / self._interval_factor), to_timedelta(days * self._interval_factor)

    @property
    def interval(self) -> tuple[float, float]:
        """The 90% interval of `validity`."""
        if self.curve is None or not self.validity or not self.spread:
            return self.validity, self.validity
        factor = self._interval_factor
        return self._evaluate(self.at, 1 / factor)[0], self._evaluate(self.at, factor)[0]

    @property
    def uncertain(self) -> bool:
        """Whether the ends of `half_life_interval` differ by more than a factor of ten."""
        return 2 * Z_90 * self.spread > math.log(MAX_TRUSTED_INTERVAL_RATIO)

    @property
    def _interval_factor(self) -> float:
        return math.exp(min(Z_90 * self.spread, 100))

    @property
    def label(self) -> str:
        """The status and date for a prompt. It changes at most daily, so that prompt caches keep working."""
        if self.confirmed is None:
            return "undated" if self.status in ("undated", "unrated") else f"{self.status}, undated"
        status = self.status if self.present else f"{self.status} on {self.at.date()}"
        return f"{status}, as of {self.format_confirmed()}"

    def format_confirmed(self) -> str:
        """Return the ISO date, month or year of the last confirmation, or "" for an undated fact."""
        return self.confirmed.date().isoformat()[: _ISO_LENGTHS[self.precision]] if self.confirmed else ""

    def aged_to(self, now: datetime) -> Evidence:
        """Return this evidence at the later time `now`, by its own curve and without new observations."""
        if not self.live or now <= self.at:
            return self
        age = self.age + (now - self.at)
        validity, forecast, status = self._evaluate(now)
        return replace(self, at=now, age=age, validity=validity, forecast=forecast, status=status)

    def _evaluate(self, at: datetime, factor: float = 1) -> tuple[float, float, Status]:
        """Return `(validity, forecast, status)` at the time `at`, with the scale multiplied by `factor`."""
        curve = self.curve or Exponential(math.inf)
        survival = self.validity / (self.reliability or 1)
        state = FactState(
            status=STATUSES.index(self.status),
            family=FAMILIES.index(type(curve)),
            confirmed=-(self.age + (at - self.at)).total_seconds(),
            until=(self.until - at).total_seconds() if self.until else math.inf,
            reliability=self.reliability,
            threshold=self.threshold,
            scale_days=curve.days * factor,
            shape=curve.shape,
            recurrence=max(self.forecast - survival, 0) / max(1 - survival, 1e-9),
            replacement_probability=self.replacement_probability,
            **curve.schedule._asdict() if curve.schedule else {},
        )
        _, validity, forecast, status = evaluate_state(state, 0.0)
        return validity, forecast, STATUSES[status]

    def to_json(self) -> dict[str, Any]:
        """Return the JSON values that a hit carries in its metadata. The fact's text is left out."""
        fact, curve, confirmed, until = self.fact, self.curve, self.confirmed, self.until
        half_life = curve.days_until(0.5) if curve else math.inf
        return {
            "validity": self.validity,
            "status": self.status,
            "label": self.label,
            "forecast": self.forecast,
            "reliability": self.reliability,
            "threshold": self.threshold,
            "age_days": self.age / _DAY,
            "half_life_days": half_life if half_life < math.inf else None,
            "basis": self.basis,
            "uncertain": self.uncertain,
            "confirmed": confirmed and confirmed.isoformat(),
            "precision": self.precision,
            "until": until and until.isoformat(),
            "at": _format_time(self.at, self.at.tzinfo),
            "present": self.present,
            "live": self.live,
            "replaced": [*self.replaced],
            "replaced_by": self.replaced_by,
            "replacement_probability": self.replacement_probability,
            "conflicts": [*self.conflicts],
            "versions_capped": self.capped,
            "fact": {key: to_scalar(fact[key]) for key in self.known_keys if key in fact},
            "scope": [*self.scope],
            "curve": curve and curve.to_json(),
            "spread": self.spread,
            "premises": [[get_text(premise.fact), premise.to_json()] for premise in self.premises],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], text: str) -> Evidence:
        """Invert `to_json` for a hit with this `text`. Keys that older checkpoints lack have defaults."""
        names = (
            "validity",
            "status",
            "forecast",
            "reliability",
            "threshold",
            "basis",
            "spread",
            "present",
            "live",
        )
        return cls(
            **{name: data[name] for name in names},
            fact=Fact({**data["fact"], "text": text}),
            age=timedelta(days=data["age_days"]),
            confirmed=data["confirmed"] and datetime.fromisoformat(data["confirmed"]),
            precision=data.get("precision"),
            until=data["until"] and datetime.fromisoformat(data["until"]),
            at=datetime.fromisoformat(data["at"]),
            curve=data["curve"] and Curve.from_json(data["curve"]),
            scope=Fact({key: data["fact"].get(key) for key in data["scope"]}),
            replaced=tuple(data["replaced"]),
            replaced_by=data["replaced_by"],
            replacement_probability=data.get("replacement_probability", 0.0),
            conflicts=tuple(data.get("conflicts", ())),
            capped=data.get("versions_capped", False),
            premises=tuple(
                cls.from_json(premise, premise_text) for premise_text, premise in data["premises"]
            ),
            known_keys=tuple(data["fact"]),
        )


# A default that stayed on the class would keep `__getattr__` from loading a lazy instance.
for _field in fields(Evidence):
    if _field.default is not MISSING:
        delattr(Evidence, _field.name)


@lru_cache(maxsize=16)
def _format_time(time: datetime, zone: tzinfo | None) -> str:
    """`zone` is part of the cache key, because equal instants in two zones are written differently."""
    return time.isoformat()


def get_value(fact: Mapping[str, Any]) -> Scalar:
    """Return the value of `fact`, or its text if it has no value."""
    value = to_scalar(fact.get("value"))
    return to_scalar(fact.get("text")) if value is None else value


def get_text(fact: Mapping[str, Any]) -> str:
    """Return the text of `fact`, or a sentence made from its subject, predicate and value."""
    if (text := to_scalar(fact.get("text"))) is not None:
        return str(text)
    subject, predicate, value = (
        to_name(to_scalar(fact.get(key))) for key in ("subject", "predicate", "value")
    )
    topic = " of ".join(filter(None, [predicate.replace("_", " "), subject]))
    return f"The {topic or 'value'} is {value or 'unknown'}."


def format_hit(number: int, label: str | None, text: str) -> str:
    """Return a numbered hit for a prompt."""
    return f"[{number}] ({label}) {text}" if label else f"[{number}] {text}"

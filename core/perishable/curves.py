"""Survival curves: the probability that a fact is unchanged, as a function of its age."""

import math
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from perishable.errors import InputError
from perishable.facts.timestamps import DAY

Z_90 = 1.645  # standard deviations to either end of a 90% interval
MAX_TRUSTED_INTERVAL_RATIO = 10  # the ratio between the ends of a half-life's interval


class Schedule(NamedTuple):
    """Periodic bulk events, such as a yearly price revision. Each field is a scalar or an array.

    Attributes:
        event_days: The operational age that each event adds; 0 without a schedule.
        frequency: The number of events per day.
        phase: The fraction of the period that had passed at age 0.
    """

    event_days: Any
    frequency: Any
    phase: Any


def to_operational_age(age_days: Any, event_days: Any, frequency: Any, phase: Any) -> Any:
    """Return the age on a clock that jumps at each event of a `Schedule`, and is slower in between."""
    return age_days * (1 - event_days * frequency) + event_days * ((age_days * frequency + phase) // 1)


@dataclass(frozen=True, slots=True, init=False)
class Curve:
    """A survival function S(t). A family defines it on t / scale, for floats and arrays alike.

    Args:
        scale: A timedelta or a number of days.
        shape: The shape parameter, in families that have one.
        schedule: If set, t is the operational age. Only a fit sets it; `half_lives` ignores it.
    """

    days: float
    shape: float
    schedule: Schedule | None = field(repr=False)

    def __init__(
        self, scale: timedelta | float, shape: float = 1.0, schedule: Schedule | None = None
    ) -> None:
        days = scale.total_seconds() / DAY if isinstance(scale, timedelta) else scale
        if not (days > 0 and 0 < shape < math.inf):
            raise InputError(
                f"{type(self).__name__} needs a positive scale and shape, got {scale} and {shape}."
            )
        object.__setattr__(self, "days", days)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "schedule", schedule)

    @staticmethod
    def evaluate_scaled(scaled_age: Any, shape: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def invert_scaled(probability: float, shape: float) -> float:
        raise NotImplementedError

    def survival(self, age_days: float) -> float:
        """Return S(`age_days`)."""
        age_days = to_operational_age(age_days, *self.schedule) if self.schedule else age_days
        return float(compute_survival(FAMILIES.index(type(self)), age_days / self.days, self.shape))

    def days_until(self, probability: float) -> float:
        """Return the age in days at which S falls to `probability`, or infinity if it never does."""
        if probability <= 0 or self.days == math.inf:
            return math.inf
        try:
            days = self.days * self.invert_scaled(probability if probability < 1 else 1.0, self.shape)
        except OverflowError:
            return math.inf
        if self.schedule is None:
            return days
        event_days, frequency, phase = self.schedule
        speed = 1 - event_days * frequency  # of the operational clock between events
        cycles, remainder = divmod(days * frequency + speed * phase, 1)
        return float((cycles + min(remainder / speed, 1) - phase) / frequency)

    def to_json(self) -> dict[str, Any]:
        days = self.days if self.days < math.inf else None
        data = {"family": type(self).__name__, "days": days, "shape": self.shape}
        return data | {"schedule": [*self.schedule]} if self.schedule else data

    @staticmethod
    def from_json(data: dict[str, Any]) -> Curve:
        family = next(family for family in FAMILIES if family.__name__ == data["family"])
        schedule = Schedule(*data["schedule"]) if "schedule" in data else None
        return family(data["days"] or math.inf, data["shape"], schedule)


class Weibull(Curve):
    """S(t) = exp(-(t / scale) ** shape). The hazard falls with age if `shape` is below 1."""

    @staticmethod
    def evaluate_scaled(scaled_age: Any, shape: Any) -> Any:
        return math.e ** -(scaled_age**shape)

    @staticmethod
    def invert_scaled(probability: float, shape: float) -> float:
        return math.pow(-math.log(probability), 1 / shape)


class Exponential(Weibull):
    """S(t) = exp(-t / scale). The scale is the mean lifetime, and the half-life is scale * ln 2."""


class Linear(Curve):
    """S(t) = max(1 - t / scale, 0)."""

    @staticmethod
    def evaluate_scaled(scaled_age: Any, shape: Any) -> Any:
        return abs(1 - scaled_age) * (scaled_age < 1)

    @staticmethod
    def invert_scaled(probability: float, shape: float) -> float:
        return 1 - probability


class PowerLaw(Curve):
    """S(t) = (1 + t / scale) ** -shape, which falls quickly at first and has a heavy tail."""

    @staticmethod
    def evaluate_scaled(scaled_age: Any, shape: Any) -> Any:
        return (1 + scaled_age) ** -shape

    @staticmethod
    def invert_scaled(probability: float, shape: float) -> float:
        return math.pow(probability, -1 / shape) - 1


class TimeToLive(Curve):
    """S(t) = 1 for t <= scale, and 0 after it."""

    @staticmethod
    def evaluate_scaled(scaled_age: Any, shape: Any) -> Any:
        return (scaled_age <= 1) * 1.0

    @staticmethod
    def invert_scaled(probability: float, shape: float) -> float:
        return 1.0


FAMILIES: tuple[type[Curve], ...] = (Weibull, Exponential, Linear, PowerLaw, TimeToLive)


def compute_survival(family: Any, scaled_age: Any, shape: Any) -> Any:
    """Return S for one curve or for arrays of curves. `family` indexes `FAMILIES`."""
    if isinstance(family, int):
        try:
            return FAMILIES[family].evaluate_scaled(scaled_age, shape)
        except OverflowError:
            return 0.0
    with np.errstate(over="ignore"):
        survival = Weibull.evaluate_scaled(scaled_age, shape)
    for index in set(family[family > FAMILIES.index(Exponential)].tolist()):
        mask = family == index
        survival[mask] = FAMILIES[index].evaluate_scaled(scaled_age[mask], shape[mask])
    return survival


def to_curve(half_life: timedelta | Curve | None, parameter_name: str) -> Curve:
    """Convert a half-life to an exponential curve. None gives a curve that stays at 1."""
    if isinstance(half_life, Curve):
        if type(half_life) not in FAMILIES:
            names = ", ".join(family.__name__ for family in FAMILIES)
            raise InputError(
                f"{parameter_name} is a {type(half_life).__name__}; expected one of {names}.", parameter_name
            )
        return half_life
    if half_life is None:
        return Exponential(math.inf)
    if not isinstance(half_life, timedelta) or half_life <= timedelta(0):
        raise InputError(
            f"{parameter_name} is {half_life!r}. Pass a positive timedelta, such as timedelta(days=7), "
            'a Curve, or None for "never expires".'
        )
    return Exponential(half_life / timedelta(days=1) / math.log(2))

"""The hand-set options of a `Freshness`: their validation, and their JSON form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cached_property
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from perishable.curves import Curve
from perishable.errors import InputError
from perishable.facts.arrays import Floats, Ints, find_key_indices, make_filled_array
from perishable.facts.schema import Schema
from perishable.facts.timeline import ChangeRules
from perishable.facts.values import Scalar, hash_name, normalize_name

DEFAULT_THRESHOLD = 0.5

type Threshold = float | Mapping[str, float]
"""One minimum validity, or one for each predicate, with `"*"` for all others."""


class Thresholds:
    """The minimum validity by predicate."""

    def __init__(self, threshold: Threshold) -> None:
        items = threshold.items() if isinstance(threshold, Mapping) else [("*", threshold)]
        self.by_name = {
            normalize_name(name): validate_probability(value, "threshold") for name, value in items
        }
        self._ids = np.array(sorted(map(hash_name, self.by_name)), np.int64)
        self._values = np.array([self.by_name[name] for name in sorted(self.by_name, key=hash_name)])

    def get_threshold(self, predicate: Scalar, default: float) -> float:
        return self.by_name.get(normalize_name(predicate), self.by_name.get("*", default))

    def get_array(self, predicate_ids: Ints) -> Floats:
        defaults = make_filled_array(len(predicate_ids), self.by_name.get("*", DEFAULT_THRESHOLD))
        if self.by_name.keys() <= {"*"}:
            return defaults
        indices, found = find_key_indices(self._ids, predicate_ids)
        return np.where(found, self._values[indices], defaults)


@dataclass(frozen=True)
class Settings:
    """Validated options; see `Freshness`. Predicates are keyed by their normalized names."""

    schema: Schema
    curves: Mapping[str, Curve]
    default_curve: Curve | None
    thresholds: Thresholds
    multi_valued: Mapping[str, bool]
    tolerances: Mapping[str, float]
    undated_age: timedelta

    def __post_init__(self) -> None:
        for name, tolerance in self.tolerances.items():
            if not (isinstance(tolerance, Real) and tolerance >= 0):
                raise InputError(f"tolerances[{name!r}] must be 0 or more, got {tolerance!r}.", "tolerances")
        if not (isinstance(age := self.undated_age, timedelta) and age >= timedelta(0)):
            raise InputError(f"undated_age must be a timedelta of 0 or more, got {age!r}.", "undated_age")

    @cached_property
    def rules(self) -> ChangeRules:
        tolerances = {hash_name(name): tolerance for name, tolerance in self.tolerances.items()}
        declared = frozenset(map(hash_name, self.multi_valued))
        multi_valued = frozenset(hash_name(name) for name, flag in self.multi_valued.items() if flag)
        return ChangeRules(tolerances, multi_valued, declared - multi_valued)

    def to_json(self) -> dict[str, Any]:
        """Return the constructor options that give these settings, as JSON values."""
        schema, zone = self.schema, self.schema.time_parser.zone
        return {
            "half_lives": {name: curve.to_json() for name, curve in self.curves.items()},
            "default_half_life": self.default_curve and self.default_curve.to_json(),
            "threshold": self.thresholds.by_name,
            "multi_valued": self.multi_valued,
            "tolerances": {name: float(tolerance) for name, tolerance in self.tolerances.items()},
            "undated_age": self.undated_age.total_seconds(),
            "keys": dict(schema.keys),
            "scope": None if schema.detect_tenants else schema.scope,
            "levels": schema.levels,
            "document": schema.document,
            "zone": str(zone) if (offset := zone.utcoffset(None)) is None else offset.total_seconds(),
            "day_first": schema.time_parser.day_first,
        }


def parse_saved_options(data: dict[str, Any]) -> dict[str, Any]:
    """Invert `Settings.to_json`."""
    zone, default = data["zone"], data["default_half_life"]
    return data | {
        "half_lives": {name: Curve.from_json(curve) for name, curve in data["half_lives"].items()},
        "default_half_life": default and Curve.from_json(default),
        "undated_age": timedelta(seconds=data["undated_age"]),
        "zone": zone if isinstance(zone, str) else timezone(timedelta(seconds=zone)),
    }


def to_timezone(zone: str | tzinfo) -> tzinfo:
    """Convert `zone` to a fixed offset or a named zone, the two kinds that can be saved."""
    if isinstance(zone, tzinfo) and (offset := zone.utcoffset(None)) is not None:
        return timezone(offset)
    try:
        return UTC if zone == "UTC" else ZoneInfo(str(zone))
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InputError(f"zone={zone!r} is not a time zone, such as 'Europe/Paris'.", "zone") from None


def to_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def to_flags(names: str | Iterable[str] | Mapping[str, bool]) -> dict[str, bool]:
    flags = names if isinstance(names, Mapping) else dict.fromkeys(to_names(names), True)
    return {normalize_name(name): bool(flag) for name, flag in flags.items()}


def validate_types(**parameters: tuple[Any, Any, str]) -> None:
    """Check each `(value, expected_type, example)`, where the value may also be None."""
    for name, (value, expected_type, example) in parameters.items():
        if value is not None and not isinstance(value, expected_type):
            raise InputError(f"{name} is {value!r:.80}. Write it like {name}={example}.", name)


def validate_probability(value: Any, parameter_name: str) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise InputError(f"{parameter_name} must be a number from 0 to 1, got {value!r}.", parameter_name)
    return float(value)

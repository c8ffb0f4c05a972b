"""The fields of a fact, and their mapping to the keys of the user's records."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

from perishable.errors import InputError
from perishable.facts.rows import Rows
from perishable.facts.timestamps import TimeParser
from perishable.facts.values import normalize_name, to_scalar

FIELD_NAMES = (
    *("time", "subject", "predicate", "value", "text", "context"),
    *("until", "reliability", "source", "verified_at", "deleted"),
)
TENANT_KEYS = (
    *("tenant", "tenant_id", "user_id", "org_id", "organization_id", "organisation_id"),
    *("workspace_id", "account_id", "customer_id", "team_id", "customer", "workspace"),
)
# Keys that standard document loaders set, in order of preference. A file's mtime is late, because a copy or
# a clone resets it. After it come the keys that may mean something else, such as the date of an event.
LOADER_KEYS = {
    "time": (
        *("updated_at", "last_modified", "lastModifiedDateTime", "last_edited_time", "lastmod", "moddate"),
        *("modified_at", "modified", "modified_time", "date_modified", "updated_time", "last_updated"),
        *("when", "timestamp", "created_at", "last_modified_date", "creationdate"),
        *("updated", "publish_date", "published_at", "created", "created_time", "date"),
    ),
    "deleted": ("is_deleted", "deleted_at"),
    "source": ("file_path", "url", "web_url", "path", "file_name"),
}
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])[ _-](?=[^\W_])")  # "_source" is not "source"
_MAX_CACHED_LAYOUTS = 1024

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldMap:
    """Maps the keys of records to fields.

    Attributes:
        keys: The key of each field, or several in order of preference, such as `{"time": "published"}`.
        scope: Keys, such as a tenant, that partition the facts.
        levels: Keys that affect the rate, from the broadest to the narrowest.
        document: The key that identifies a document across its revisions.
        detect_tenants: Whether to read `TENANT_KEYS` when `scope` is empty.
    """

    keys: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    scope: tuple[str, ...] = ()
    levels: tuple[str, ...] = ("context",)
    document: str | None = None
    time_parser: TimeParser = field(default_factory=TimeParser)
    detect_tenants: bool = True
    _aliases: dict[Any, dict[str, list[Any]]] = field(default_factory=dict, init=False, compare=False)
    _logged_keys: set[str] = field(default_factory=set, init=False, compare=False)

    def __post_init__(self) -> None:
        for name, keys in self.keys.items():
            if name not in FIELD_NAMES:
                raise InputError(
                    f"keys has {name!r}, which is none of {', '.join(FIELD_NAMES)}. "
                    "Put the field first and your key second, as in keys={'time': 'published'}.",
                    "keys",
                )
            if not (keys and isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys)):
                raise InputError(f"keys[{name!r}] must be a key or a list of keys, got {keys!r:.80}.", "keys")

    @cached_property
    def identity(self) -> tuple[str, ...]:
        """The fields that identify a fact's concept."""
        return ("subject", "predicate", *self.scope, *filter(None, [self.document]))

    @cached_property
    def known_keys(self) -> tuple[str, ...]:
        """The fields, other than the text, that are needed to assess a fact again."""
        return tuple(key for key in self.field_names if key != "text")

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*FIELD_NAMES, *self.identity, *self.levels)))

    @cached_property
    def configured_keys(self) -> tuple[str, ...]:
        return tuple(key for name in self.keys for key in self.get_keys(name))

    def get_keys(self, name: str) -> tuple[str, ...]:
        """Return the keys that are configured for the field `name`, by default `name` itself."""
        keys = self.keys.get(name, name)
        return (keys,) if isinstance(keys, str) else tuple(keys)

    def get_key(self, name: str) -> str:
        return self.get_keys(name)[0]

    def find_key(self, record: Mapping[str, Any], name: str) -> str:
        """Return the key under which `record` holds the field `name`, or `name` if it has none."""
        keys: list[str] = self.resolve_aliases(tuple(record)).get(name, [name])
        for key in keys[:-1]:
            if to_scalar(record[key]) is not None:
                return key
        return keys[-1]

    def has_time_key(self, keys: Iterable[Any]) -> bool:
        return bool(self._match_field("time", tuple(keys)))

    def is_history_header(self, keys: Iterable[Any]) -> bool:
        """Return whether `keys` name a time and another field, unlike a cover sheet with a date."""
        names = {name for name in self.field_names if self._match_field(name, tuple(keys))}
        return "time" in names and len(names) > 1

    def find_tenant_keys(self, keys: Iterable[Any]) -> tuple[str, ...]:
        """Return the conventional tenant keys among `keys`, or none if a scope was configured."""
        is_enabled = self.detect_tenants and not self.scope
        return _match_tenant_keys(frozenset(keys), self.configured_keys) if is_enabled else ()

    def resolve_aliases(self, keys: tuple[Any, ...]) -> dict[str, list[Any]]:
        """Map each field that a record with `keys` holds under other names to those names, best first."""
        aliases = self._aliases.get(keys)
        if aliases is None:
            if len(self._aliases) >= _MAX_CACHED_LAYOUTS:
                self._aliases.clear()
            matches = ((name, self._match_field(name, keys)) for name in self.field_names)
            aliases = self._aliases[keys] = {
                name: match for name, match in matches if match not in ([], [name])
            }
            for name in filter(aliases.__contains__, LOADER_KEYS):
                self._log_loader_key(name, aliases[name][0])
        return aliases

    def rename_keys(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `record` with each aliased field also under its field name."""
        aliases = self.resolve_aliases(tuple(record))
        if not aliases:
            return record
        renamed = dict(record)
        for name, keys in aliases.items():
            renamed[name] = record[keys[0] if len(keys) == 1 else self.find_key(record, name)]
        return renamed

    def get_column(self, records: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
        """Return the field `name` of each record, or None, without renaming the records."""
        if len(keys := self.get_keys(name)) == 1:
            with suppress(KeyError):
                return list(map(itemgetter(*keys), records))
        if not any(name in self.resolve_aliases(layout) for layout in set(map(tuple, records))):
            return [record.get(name) for record in records]
        return [record.get(self.find_key(record, name)) for record in records]

    def make_cell_error(self, rows: Rows, row: int, name: str, hint: str) -> InputError:
        cell = f"{self.get_key(name)}={rows.get_cell(name, row)!r:.80}"
        parameter = "day_first" if "day_first" in hint else None
        return InputError(f"{rows.format_location(row)}: cannot read {cell}: {hint}.", parameter)

    def _match_field(self, name: str, keys: tuple[Any, ...]) -> list[Any]:
        matches = _match_keys(self.get_keys(name), keys) or _match_keys([name], keys)
        if matches or name in self.keys or name not in LOADER_KEYS:
            return matches
        return [key for key in _match_keys(LOADER_KEYS[name], keys) if key not in self.configured_keys]

    def _log_loader_key(self, name: str, key: str) -> None:
        if name not in self.keys and _normalize_key(key) != name and key not in self._logged_keys:
            self._logged_keys.add(key)
            logger.warning("Reading the %s from %r. Set keys={%r: ...} to choose.", name, key, name)


@lru_cache(maxsize=4096)
def _normalize_key(key: Any) -> str:
    """Return one spelling for "Checked On", "checkedOn" and "checked_on"."""
    return _WORD_SEPARATOR.sub("", normalize_name(str(key)))


def _match_keys(names: Iterable[str], keys: Sequence[Any]) -> list[Any]:
    """Return the key that matches each of `names`, in their order, preferring the exact spelling."""
    by_normalized = {_normalize_key(key): key for key in reversed(keys)}
    matches = (name if name in keys else by_normalized.get(_normalize_key(name)) for name in names)
    return [key for key in dict.fromkeys(matches) if key is not None]


@lru_cache(maxsize=_MAX_CACHED_LAYOUTS)
def _match_tenant_keys(keys: frozenset[Any], excluded_keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in _match_keys(TENANT_KEYS, sorted(keys, key=str)) if key not in excluded_keys)

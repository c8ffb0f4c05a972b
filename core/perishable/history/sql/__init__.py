"""A durable history in SQLite or PostgreSQL, which `Freshness(database=...)` opens."""

from perishable.errors import require_extra

with require_extra("database"):
    from perishable.history.sql.history import DatabaseHistory
    from perishable.history.sql.location import Location

__all__ = ["DatabaseHistory", "Location"]

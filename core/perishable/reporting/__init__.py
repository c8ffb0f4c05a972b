"""A self-contained HTML report on a fitted model or an audit."""

from perishable.errors import require_extra

with require_extra("report"):
    from perishable.reporting.page import report

__all__ = ["report"]

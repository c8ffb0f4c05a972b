"""Assessment of facts: supersession, validity and status."""

from perishable.evidence.record import Evidence

__all__ = ["Evidence"]

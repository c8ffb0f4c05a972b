"""Features for collections of documents: the audit, and re-acquisition from local files."""

from perishable.documents.auditing import Audit, DocumentReport, audit
from perishable.documents.copies import Difference, OlderCopy
from perishable.documents.local import DocumentUpdate, LocalFiles

__all__ = ["Audit", "Difference", "DocumentReport", "DocumentUpdate", "LocalFiles", "OlderCopy", "audit"]

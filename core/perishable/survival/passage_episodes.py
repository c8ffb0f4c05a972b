"""The lifetime of each passage in a history of document revisions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, filterfalse, groupby

from perishable.facts.timestamps import DAY
from perishable.text.duplicates import Revision
from perishable.text.relations import parse_name

_MIN_RENAMED_FRACTION = 0.5


@dataclass(slots=True, eq=False)
class PassageEpisode:
    """The interval in which a document had one chunk.

    Attributes:
        document: The document's concept id.
        lineage: Shared by the successive edits of one passage.
        written: When its content was last edited. It precedes `start` if the chunk was only reformatted.
        is_changed: Whether it ended in an edit or a deletion, and not in a reformatting or a move.
    """

    document: int
    text: str
    lineage: int
    written: float
    start: float
    end: float = math.inf
    is_changed: bool = False


class PassageTracker:
    """Replays revisions day by day, so that a passage that moves between documents is seen to survive.

    Attributes:
        episodes: One for each chunk of each document, from its first revision to its last.
        renames: For a deleted document whose passages moved to a new one, that document's concept id.
    """

    def __init__(self, revisions: Mapping[int, list[Revision]]) -> None:
        self.revisions = revisions
        self.episodes: list[PassageEpisode] = []
        self.renames: dict[int, int] = {}
        self._live: dict[int, dict[str, PassageEpisode]] = defaultdict(dict)
        self._text_counts: Counter[str] = Counter()
        self._written: dict[str, float] = {}
        self._lineages = count()
        events = [(document, revision) for document, history in revisions.items() for revision in history]
        events.sort(key=lambda event: event[1].time)
        for _, daily_events in groupby(events, key=lambda event: event[1].time // DAY):
            self._apply_revisions(dict(daily_events))
        for source, target in reversed(self.renames.items()):
            self.renames[source] = self.renames.get(target, target)

    def get_document(self, episode: PassageEpisode) -> int:
        """Return the concept id that the document of `episode` has after its last rename."""
        return self.renames.get(episode.document, episode.document)

    def _apply_revisions(self, revisions: Mapping[int, Revision]) -> None:
        new_documents = {document for document in revisions if not self._live[document]}
        removed, added = list(self._remove_chunks(revisions)), list(self._add_chunks(revisions))
        moves: Counter[tuple[int, int]] = Counter()
        for old, new, is_equal in self._match_chunks(removed, added):
            new.lineage, new.written = old.lineage, old.written if is_equal else new.written
            moves[old.document, new.document] += 1
        self.episodes += added
        for document in new_documents & self.renames.keys():
            del self.renames[document]
        for (source, target), moved_count in moves.items():
            if target not in new_documents or self._live[source]:
                continue
            # A document that was moved to an archive is retired, and must not confirm its indexed chunks.
            old_name, new_name = (parse_name(revisions[key].source) for key in (source, target))
            is_rename = new_name.inactive_count <= old_name.inactive_count
            if is_rename and moved_count > _MIN_RENAMED_FRACTION * len(self._live[target]):
                self.renames[source] = target

    def _match_chunks(
        self, removed: list[PassageEpisode], added: list[PassageEpisode]
    ) -> Iterator[tuple[PassageEpisode, PassageEpisode, bool]]:
        """Set `is_changed` on `removed`. Yield each added chunk's predecessor, it, and if they are equal."""
        moved = {episode.text: episode for episode in removed}
        yield from ((moved[episode.text], episode, True) for episode in added if episode.text in moved)
        if not (missing := [episode for episode in removed if not self._text_counts[episode.text]]):
            return
        added = [episode for episode in added if episode.text not in moved]
        old, new = (Revision("", 0, [item.text for item in episodes]) for episodes in (missing, added))
        for episode, chunk in zip(missing, old.chunks, strict=True):
            episode.is_changed = not new.contains_words(chunk)
        for episode, chunk in zip(added, new.chunks, strict=True):
            if (closest := old.find_closest(chunk)) is not None:
                yield missing[closest], episode, old.contains_words(chunk)

    def _add_chunks(self, revisions: Mapping[int, Revision]) -> Iterator[PassageEpisode]:
        for document, revision in revisions.items():
            live, time = self._live[document], revision.time
            for text in filterfalse(live.__contains__, revision.texts):
                if not self._text_counts[text]:
                    self._written[text] = time  # a copy of a live chunk keeps the original's time
                live[text] = PassageEpisode(document, text, next(self._lineages), self._written[text], time)
                self._text_counts[text] += 1
                yield live[text]

    def _remove_chunks(self, revisions: Mapping[int, Revision]) -> Iterator[PassageEpisode]:
        for document, revision in revisions.items():
            live, kept = self._live[document], set(revision.texts)
            for text in [text for text in live if text not in kept]:
                live[text].end = revision.time
                self._text_counts[text] -= 1
                yield live.pop(text)

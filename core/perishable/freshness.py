"""The public facade: an assessor that can also be fitted, summarized, saved and loaded."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from perishable.caches import clear_caches
from perishable.embedders import Embedder
from perishable.errors import InputError
from perishable.evidence.assessor import MIN_EAGER_ROWS, Assessor
from perishable.evidence.revisions import assign_revision_concepts
from perishable.facts.schema import FactsLike
from perishable.history.files import DocumentDirectory, is_document_directory
from perishable.survival.methods import Method
from perishable.survival.passages import PassageModel
from perishable.text.note_rates import NoteRates

if TYPE_CHECKING:
    import pandas as pd

    from perishable.inference.training import TrainingResult


_ERASE_LOCK = threading.Lock()


class Freshness(Assessor):
    """Estimates the probability that facts are still true. Thread-safe, and usable without a fit.

    A fact's validity is S(age) * reliability, where S is its survival curve and the age counts from its
    last confirmation. It is 0 for a fact that is future, superseded, expired or deleted.

    Args:
        half_lives: Maps a predicate to its half-life as a `timedelta`, to a `Curve`, or to None for
            "never expires".
        default_half_life: The half-life or curve of predicates that are neither hand-set nor learned.
        threshold: The minimum validity of a current fact: one number, or one per predicate with `"*"`
            for all others.
        multi_valued: Predicates, such as allergies, in which no value supersedes another.
            `{"office": False}` overrides what a fit would infer.
        tolerances: Maps a predicate to the distance within which two numbers are the same value.
        keys: Maps a field to your key, or to several in order of preference: `{"time": "published"}`.
        scope: Keys, such as a tenant, across which facts never confirm, supersede or name each other.
            If it is unset, versions of one fact that differ in a key such as `tenant_id` raise `InputError`.
        levels: Keys that affect the learned rate, from the broadest to the narrowest.
        document: The key that identifies a document across its revisions.
        zone: The time zone of times that have none.
        day_first: Whether 03/04/2026 is in April. By default it is inferred from the other dates.
        undated_age: The age that is assumed for a fact without a date.
        text: A `TextModel`, for facts without a subject and a predicate.
        clock: Returns the current time.
        database: Stores the history for all workers: an SQLite path or URL, a PostgreSQL URL, or an
            SQLAlchemy engine. By default the history is in memory.
        database_timeout: The seconds to wait for the database before raising `DatabaseError`.
    """

    def __repr__(self) -> str:
        learned = int(self.model.profiles.known.sum()) if self.model else 0
        learned += sum(not passage for _, passage in self.passage_model.effects)  # the corpus and documents
        return f"<Freshness: {learned} shelf lives learned, {len(self.settings.curves)} set by hand>"

    @classmethod
    def fit(
        cls,
        history: FactsLike | None = None,
        complete_until: Any = None,
        *,
        prior: Freshness | None = None,
        embedder: Embedder | None = None,
        progress: Callable[[str], None] | None = None,
        client: Any = None,
        method: Method = "map",
        iterations: int | None = None,
        queries: Iterable[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> Self:
        """Fit a survival model to `history`, and return a `Freshness` that holds both.

        Args:
            history: A pandas or Dask DataFrame, an iterable of facts, a file's path, or a directory of
                documents with its git history. With `database`, it is added to the stored history, and may
                be omitted.
            complete_until: Declares that the rows are a log of every change up to this time, so that a value
                is confirmed until then. A future time is capped at the present. By default rows are samples.
            prior: A `Freshness` fitted on other data, whose model is the prior.
            embedder: Compares free-text values, and matches new predicates to known ones by name.
            progress: Is called with the name of each stage.
            client: A Dask client, whose cluster reads a Dask DataFrame or a directory of Parquet files.
            method: "map" finds the most probable parameters, "nuts" and "vi" their posterior, and
                "ranking" those that order `queries` best. `inference` then holds the diagnostics.
            iterations: The number of draws per NUTS chain, or of variational inference steps.
            queries: Mappings with `hits` (facts), their `scores` and relevance `labels`, and the time `at`.
            options: The constructor's arguments.
        """
        from perishable.inference.training import Trainer, parse_log_end

        freshness = cls(**options)
        freshness.complete_until = parse_log_end(freshness, complete_until)
        trainer = Trainer(freshness, prior, embedder, progress, method, iterations, queries)
        if client is not None or hasattr(history, "npartitions"):
            from perishable.survival.distributed import Shards

            shards = Shards(history, freshness.schema, client)
            for shard in filter(len, shards):
                freshness.history.add(shard)
            freshness._apply_training(trainer.fit_sample(*shards.draw_sample()))
        elif is_document_directory(history):
            freshness._load_directory(DocumentDirectory(Path(history), progress))
            freshness._apply_training(trainer.fit_history())
        elif freshness._load_history([] if history is None else history):
            freshness._apply_training(trainer.fit_history())
        elif method != "map":
            raise InputError(f"method={method!r} requires facts with a subject and a predicate.")
        if freshness.complete_until is not None:
            freshness.logged = freshness.history.get_concept_ids()
        freshness.update_index(MIN_EAGER_ROWS)
        return freshness

    def _load_history(self, history: FactsLike) -> bool:
        """Store `history` and fit the text rates. Return False if it consists of unkeyed text only."""
        rows = self.schema.to_rows(history)
        facts = assign_revision_concepts(self.schema.parse_history(rows))
        if self.text is not None:
            self.note_rates = NoteRates.fit(facts, self.text, self.complete_until)
            if len(facts) and not facts.get_ids("concept").any():
                return False
        self.insert_observations(facts, rows)
        return True

    def _load_directory(self, directory: DocumentDirectory) -> None:
        """Store the revisions in `directory`, whose git history is a log of every change."""
        from perishable.inference.documents import read_directory_history

        self.history.add(read_directory_history(directory, self.schema))
        self.complete_until = self.complete_until or directory.complete_until
        self.passage_model = PassageModel(root=directory.path.resolve().name)

    def _apply_training(self, result: TrainingResult) -> None:
        self.set_model(result.model)
        self.inference, self.passage_model = result.inference, result.passage_model or self.passage_model

    def refit(
        self,
        *,
        prior: Freshness | None = None,
        embedder: Embedder | None = None,
        progress: Callable[[str], None] | None = None,
        method: Method | None = None,
        iterations: int | None = None,
        queries: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        """Fit the model again to the whole history, by default with the same method. See `fit`."""
        from perishable.inference.training import Trainer

        method = method or self.inference.method
        trainer = Trainer(self, prior, embedder, progress, method, iterations, queries)
        self._apply_training(trainer.fit_history())
        self.update_index(MIN_EAGER_ROWS)

    def erase(self, subject: Any, /, **scope: Any) -> int:
        """Remove a subject from the history and the model, and return the number of facts removed.

        Args:
            subject: One subject, or a list of them.
            scope: The subject's value for each scope key.
        """
        from perishable.persistence.erasure import compute_subject_ids, erase_from_model

        subjects = compute_subject_ids(self.schema, subject, scope)
        erased = self.history.erase(subjects)
        with _ERASE_LOCK:
            model, self.logged = erase_from_model(subjects, erased, self.model, self.logged)
            self.set_model(model)
            self.passage_model = self.passage_model.drop_documents(subjects)
        self.update_index()  # the old index still refers to the erased rows
        clear_caches()
        return len(erased)

    @staticmethod
    def erase_saved(path: str | os.PathLike[str], subject: Any, /, **scope: Any) -> int:
        """Like `erase`, for a file that `save` wrote. No database is opened."""
        from perishable.persistence.erasure import erase_from_file

        return erase_from_file(path, subject, scope)

    def summary(self) -> pd.DataFrame:
        """Return the shelf life of each predicate. Hand-set curves replace learned ones.

        The columns include `kind`, `tau_days` and `kappa` (the Weibull scale and shape) and `half_life_days`.
        """
        from perishable.evidence.summaries import build_summary

        return build_summary(self)

    def stale(self, by: Any = None) -> pd.DataFrame:
        """Return the history's facts that are below their threshold now, or will be `by` a later time.

        Rows are in ascending validity. Those marked `vanished`, whose subject is no longer being observed
        while others are, come last.
        """
        from perishable.evidence.summaries import list_stale_facts

        return list_stale_facts(self, by)

    def plan_refresh(self, budget: int, at: Any = None, demand: FactsLike | None = None) -> pd.DataFrame:
        """Return the concepts or documents whose fetch prevents the most stale answers, best first.

        The gain of a fetch is demand * lifetime * (1 - exp(-H) * (1 + H)), where H is the cumulative hazard
        since the last confirmation. Deleted, unrated and permanent facts have no gain and are omitted.

        Args:
            budget: The maximum number of rows.
            at: The time of the fetches. The default is the clock's time.
            demand: A table or file with the key columns and a `demand` column; omitted concepts have none.
                The default is the retrievals counted in this process, or equal demand if there were none.

        Returns:
            The key columns, `source` if the history has one, `confirmed`, `stale_probability`, `demand`
            and `gain`.
        """
        from perishable.evidence.refresh import plan_refresh

        return plan_refresh(self, budget, at, demand)

    def fast_subjects(self) -> pd.DataFrame:
        """Return the subjects whose facts change unusually fast for their context."""
        from perishable.survival.fitting import find_fast_subjects

        return find_fast_subjects(self.get_fitted_model(), self.history.read_all())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, the history and the model to `path` atomically.

        Neither the rows nor the address of a `database` are written.
        """
        from perishable.persistence.serialization import save_state

        save_state(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Read a file that `save` wrote.

        Args:
            options: Override the saved options, and supply what is not saved: a `clock`, an `embedder`,
                a custom `text` or a `database`. A history in the file is copied into an empty database.
        """
        from perishable.persistence.serialization import load_state

        return load_state(cls, path, options)

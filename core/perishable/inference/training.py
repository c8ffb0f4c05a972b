"""Selection of the fitting method. Training returns a result and does not modify the assessor."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from perishable.embedders import Embedder
from perishable.errors import InputError
from perishable.evidence.assessor import Assessor
from perishable.evidence.revisions import find_document_rows
from perishable.facts.table import FactTable
from perishable.inference.documents import fit_documents
from perishable.inference.queries import read_queries
from perishable.inference.ranking import MIN_QUERIES, fit_ranking
from perishable.survival import ShelfLifeModel
from perishable.survival.fitting import fit_sample
from perishable.survival.lifetimes import fit_lifetimes
from perishable.survival.methods import Inference, Method
from perishable.survival.passages import PassageModel
from perishable.survival.sampling import PredicateCounts

METHODS = get_args(Method.__value__)


class TrainingResult(NamedTuple):
    model: ShelfLifeModel | None
    inference: Inference
    passage_model: PassageModel | None = None


@dataclass
class Trainer:
    """Fits a model under an assessor's settings. `Freshness.fit` documents the options.

    The constructor validates them, so that an invalid option is reported before any history is stored.
    """

    assessor: Assessor
    prior: Assessor | None
    embedder: Embedder | None
    progress: Callable[[str], None] | None
    method: Method
    iterations: int | None
    queries: Iterable[Mapping[str, Any]] | None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, got {self.method!r:.80}.")
        if (self.method == "ranking") != (self.queries is not None):
            raise InputError("method='ranking' and queries require each other. Pass both, or method='map'.")
        self._bayesian_fitter = None
        if self.method in ("nuts", "vi"):
            from perishable.inference.bayes import BayesianFitter

            self._bayesian_fitter = BayesianFitter(self.method, self.iterations)
        elif self.iterations is not None:
            raise InputError(f"iterations requires method='nuts' or 'vi', got method={self.method!r}.")
        self._queries = [] if self.queries is None else read_queries(self.assessor, self.queries, MIN_QUERIES)

    def fit_history(self) -> TrainingResult:
        """Fit a model to the assessor's history."""
        facts = self.assessor.history.read_all()
        if not len(facts):
            raise InputError("The history has no rows to learn from.")
        passage_model = None
        if len(document_rows := find_document_rows(facts)):
            passage_model = fit_documents(self.assessor, facts.take(document_rows), self.prior)
            facts = facts.take(facts.get_ids("predicate") != 0)
        if not len(facts) and self.method != "map":
            raise InputError(f"method={self.method!r} requires facts with a subject and a predicate.")
        if not len(facts):
            return TrainingResult(None, Inference(), passage_model)
        counts = PredicateCounts.from_facts(facts)
        return self.fit_sample(counts, counts.draw_sample(facts))._replace(passage_model=passage_model)

    def fit_sample(self, counts: PredicateCounts, sample: FactTable) -> TrainingResult:
        """Fit a model to a `sample` of the history that `counts` describes."""
        assessor, prior, bayesian_fitter = self.assessor, self.prior, self._bayesian_fitter
        if prior and not prior.passage_model.effects:
            prior.get_fitted_model()  # raises if the prior has neither type of model
        model = fit_sample(
            counts,
            sample,
            rules=assessor.settings.rules,
            levels=assessor.schema.levels,
            complete_until=assessor.complete_until,
            prior=prior.model if prior else None,
            embedder=self.embedder or (assessor.model.embedder if assessor.model else None),
            progress=self.progress,
            lifetime_method=bayesian_fitter or fit_lifetimes,
        )
        if self._queries:
            return TrainingResult(*fit_ranking(assessor, model, self._queries))
        diagnostics = bayesian_fitter.diagnostics if bayesian_fitter else {}
        return TrainingResult(model, Inference(self.method, diagnostics))


def parse_log_end(assessor: Assessor, complete_until: Any) -> float | None:
    """Return `complete_until` in epoch seconds, capped at the present: a log has no future changes."""
    if complete_until is None:
        return None
    log_end = assessor.schema.time_parser.parse_instant(complete_until, "complete_until")
    return min(log_end, assessor.get_now())

"""The options and the model copying that both integrations share.

Both frameworks depend on pydantic, so it is installed whenever this module is imported.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from perishable.evidence.assessor import Assessor
from perishable.retrieval.hits import ScoreKind
from perishable.retrieval.run import Run
from perishable.retrieval.scoring import Scoring
from perishable.retrieval.search import Search
from perishable.retrieval.tuned import create_ranker
from perishable.shadow import Shadow

_set_attribute = object.__setattr__


def copy_model[M: BaseModel](model: M, fields: dict[str, Any]) -> M:
    """Return `model.model_copy(update=fields)` in a third of the time. `fields` must be declared fields."""
    if model.__pydantic_private__ or model.__pydantic_extra__:
        return model.model_copy(update=fields)
    copy = object.__new__(type(model))
    _set_attribute(copy, "__dict__", model.__dict__ | fields)
    _set_attribute(copy, "__pydantic_fields_set__", model.__pydantic_fields_set__.union(fields))
    _set_attribute(copy, "__pydantic_extra__", None if model.__pydantic_extra__ is None else {})
    _set_attribute(copy, "__pydantic_private__", None if model.__pydantic_private__ is None else {})
    return copy


class RankingOptions(BaseModel):
    """The options of every retriever, compressor and postprocessor. An unknown option raises an error.

    Attributes:
        freshness: The `Freshness` that assesses the hits.
        as_of: The time to answer for; later hits are left out. A date, month or year means its end.
            The `as_of` of a call or a guard takes precedence.
        alpha, beta: If either is set, the score is `relevance ** alpha * validity ** beta`.
            If neither is, those of a ranking fit apply, and otherwise relevance orders the hits.
        min_validity: Hits with a lower validity are left out. If that removes the most relevant hit, the
            guard still counts it as used.
        focus: Whether to parse the time that the question names, such as "in 2019".
        scores: Whether higher scores are better ("similarity") or worse ("distance").
        shadow: Returns the hits unchanged, and counts what would have changed.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    freshness: Assessor = Field(exclude=True)
    as_of: Any = None
    alpha: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    beta: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    min_validity: float = Field(default=0.0, ge=0, le=1)
    focus: bool = True
    scores: ScoreKind = "auto"
    shadow: Shadow | None = Field(default=None, exclude=True)

    def create_search(self, question: str, k: int | None, run: Run | None, as_of: Any = None) -> Search:
        times = (as_of, run and run.as_of, self.as_of)
        as_of = next((time for time in times if time is not None), None)
        ranker = create_ranker(self.freshness, k, Scoring(self.alpha, self.beta, self.min_validity))
        return Search(ranker, question, as_of, run, self.focus, self.shadow)

"""The survival model. Prediction needs only NumPy; fitting also loads pandas, SciPy and scikit-learn."""

from perishable.survival.model import ShelfLifeModel

__all__ = ["ShelfLifeModel"]

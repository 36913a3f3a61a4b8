"""Mass points and latent classes."""

from lvmodels.results.core import ResultsCore


class ClassMixin(ResultsCore):
    pass

"""The members of the results that check a fit."""

from lvmodels.api.delegation import method
from lvmodels.diagnostics.comparison import compare_lr_test
from lvmodels.diagnostics.goodness import gof
from lvmodels.diagnostics.identification.verdict import IdentificationMixin
from lvmodels.diagnostics.moment_matching import latent_moments
from lvmodels.inference.profile import profile


class FitCheckMixin(IdentificationMixin):
    gof = method(gof)
    latent_moments = method(latent_moments)
    profile = method(profile)
    compare_lr_test = method(compare_lr_test)

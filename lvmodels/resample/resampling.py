# TRANSITION
from lvmodels.api.delegation import method
from lvmodels.api.results_core import ResultsCore
from lvmodels.resample import bootstrap, influence, null_distribution, simulation


class ResamplingMixin(ResultsCore):
    simulate = method(simulation.simulate)
    bootstrap = method(bootstrap.bootstrap)
    bootstrap_lr_test = method(null_distribution.bootstrap_lr_test)
    get_influence = method(influence.get_influence)

"""Identification before fitting, and the check that follows every fit."""

import numpy as np

from lvmodels.api.model_core import ModelCore
from lvmodels.diagnostics.identification.diagnosis import diagnose_model, examine
from lvmodels.diagnostics.identification.verdict import Identification, Verdict
from lvmodels.estimate.fit import Fit
from lvmodels.inference.estimate import Findings
from lvmodels.parallel import threads


class IdentificationMixin(ModelCore):
    def identification(self) -> Identification:
        """Whether any responses at this design could determine the parameters.

        The rank is that of the map from the parameters to the distribution of the data, at generic
        points. A model of full rank may still be empirically underidentified, which only
        `LatentResults.identification` can tell.

        Returns
        -------
        Identification
            Its ``remedy`` fixes parameters at the customary 0 or 1.

        Examples
        --------
        >>> import lvmodels as lv
        >>> model = lv.FactorModel.from_formula(
        ...     "y1 + y2 ~ 1", lv.datasets.load_influenza(), factors=1, family="binomial",
        ...     freq_weights="count")
        >>> model.identification()
        <Identification: underidentified, rank 3 of 4>
        """
        design = self._fitted_design()
        with threads():
            diagnosis = diagnose_model(design.problem)
        return Identification(Verdict.of(design.problem.structure, diagnosis, design.cautions))

    def _examine(self, fit: Fit) -> Findings:
        design = self._design
        diagnosis, flat, undetermined = examine(design.problem, fit)
        lacking = tuple(np.flatnonzero(undetermined).tolist())
        if not (diagnosis.troubles or design.cautions):
            return Findings(flat, lacking)
        verdict = Verdict.of(design.problem.structure, diagnosis, design.cautions)
        return Findings(flat, lacking, verdict.warnings, verdict.notes)

"""Going."""


class ResultsCore:
    pass

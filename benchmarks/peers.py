"""The Python peers. Each returns a function to time, from the frame to standard errors, and a
function that turns its result into estimates."""

import numpy as np


def glmm(data, description, points):
    import glmm

    data = data.astype({"y": float, **dict.fromkeys(description.slopes, str)})
    family = {"negbin": "negativebinomial"}.get(description.family, description.family)
    # Its optional tests are left out, as we compute none.
    options = {"link": description.link, "nagq": int(points), "anova_test": "Wald"}
    if family == "gaussian":
        options = dict.fromkeys(["reml", "satterthwaite"], bool(description.ddf))
    if description.options:
        options["weights"] = data["w"].to_numpy(float)

    def estimates(fit):
        found = {"fixed": fit.beta, "covariances": {}}
        for number, (group, _) in enumerate(fit.re_groups):
            sd, corr = fit.stddev_corr(number)
            found["covariances"][group] = np.outer(sd, sd) * corr
        dispersion = fit.dispersion
        return found | {"sigma": dispersion**0.5, "alpha": 1 / dispersion, "shape": 1 / dispersion}

    return lambda: glmm.fit(data, description.formula, family, **options), estimates


def gpboost(data, description):
    import gpboost

    def fit():
        groups = data[list(description.slopes)].to_numpy()
        model = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
        model.fit(
            y=data["y"].to_numpy(float), X=np.c_[np.ones(len(data)), data[description.covariates]]
        )
        return np.array(model.get_coef(std_err=True)), np.array(model.get_cov_pars(std_err=True))

    def estimates(found):
        variances = dict(zip(description.slopes, found[1][0], strict=True))
        return {"fixed": found[0][0], "covariances": variances}

    return fit, estimates


def MixedLM(data, description):
    from statsmodels.regression.mixed_linear_model import MixedLM

    def fit():
        formula, slopes = " + ".join(description.covariates), description.slopes["g"]
        results = MixedLM.from_formula(
            f"y ~ {formula}", data, groups="g", re_formula=" + ".join(["1", *slopes])
        ).fit(reml=False)
        return results, results.bse

    def estimates(found):
        fixed, cov, scale = found[0].fe_params, found[0].cov_re, found[0].scale
        return {
            "fixed": fixed.to_numpy(),
            "covariances": {"g": cov.to_numpy()},
            "sigma": scale**0.5,
        }

    return fit, estimates


def mirt(data, description, points):
    from mirt import fit_mirt

    answers = data.fillna(-1).to_numpy(int)
    options = {"model": "3PL" if description.guessing else "2PL", "accelerate": "squarem"}
    if description.family == "ordinal":
        lines = [f"F{k}={own[0] + 1}-{own[-1] + 1}" for k, own in enumerate(description.factors, 1)]
        lines.append("COV=" + "*".join(line.split("=")[0] for line in lines))
        options = {"model": "GRM", "spec": "\n".join(lines)}

    def estimates(fit):
        own = {k: np.reshape(v, (description.count, -1)) for k, v in fit.model.parameters.items()}
        loadings, locations = own["discrimination"], own.get("thresholds", own.get("difficulty"))
        found = {"loadings": loadings, "intercepts": -locations * loadings.sum(axis=1)[:, None]}
        found |= {"guess": own["guessing"][:, 0]} if description.guessing else {}
        return found | ({"corr": fit.factor_correlation} if "spec" in options else {})

    # Oakes' method gives the observed information, as ours does.
    return lambda: fit_mirt(answers, n_quadpts=int(points), se_method="oakes", **options), estimates

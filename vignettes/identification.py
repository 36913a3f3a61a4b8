# %% [markdown]
# # Can these data tell us every parameter?
#
# Coull and Agresti (2000, *Biometrics* 56) fitted a multivariate binomial logit-normal (BLN) model
# to the infections of 263 people in four outbreaks of influenza (Haber 1986). Rabe-Hesketh and
# Skrondal (2001, *Biometrics* 57) showed that one of its parameters is barely identified, and that
# a one-factor model says the same at far less cost. This tutorial follows their paper from start
# to end.
#
# ## The model
#
# Person $s$ is infected in outbreak $r$ with a probability whose logit is $\beta_r + \alpha_{sr}$.
# The four effects $\alpha_{sr}$ are normal with one standard deviation $\sigma$. The first three
# correlate $\rho_1$ with each other and $\rho_2$ with the fourth. With a probit link this is the
# BPN model.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import lvmodels as lv

flu = lv.datasets.load_influenza()
FORMULA = "y1 + y2 + y3 + y4 ~ 1"
SYMBOLS = {f"y{r}:Intercept": f"beta{r}" for r in range(1, 5)}
SYMBOLS |= {"sd[y1]": "sigma", "corr[y1,y2]": "rho1", "corr[y1,y4]": "rho2"}


def normal_model(link, sigma=None):
    constraints = [
        "sd[y1] = sd[y2] = sd[y3] = sd[y4]",
        "corr[y1,y2] = corr[y1,y3] = corr[y2,y3]",
        "corr[y1,y4] = corr[y2,y4] = corr[y3,y4]",
    ]
    model = lv.BinomialNormalModel.from_formula(
        FORMULA, flu, link=link, constraints=constraints, freq_weights="count"
    )
    return model if sigma is None else model.constrain(f"sd[y1] = {sigma}")


def fit_and_show_warnings(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = model.fit(**options)
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}")
    return results


def in_symbols(table):
    return table.reindex(list(SYMBOLS)).rename(index=SYMBOLS)


# %% [markdown]
# ## Tables 1 and 2
#
# Both papers integrate by 20 Gauss-Hermite points in each of the four dimensions, so we ask for
# that rule. The fit warns of the trouble without being asked.

# %%
RULE = {"integration": "hermite", "points": 20}
free = fit_and_show_warnings(normal_model("logit"), **RULE)
held = normal_model("logit", sigma=4.06).fit(**RULE)

table1 = {"estimate": free.params, "SE, sigma free": free.bse, "SE, sigma fixed": held.bse}
print(in_symbols(pd.DataFrame(table1)).round(2))
print(f"G2 = {free.gof().g2:.2f} on {free.gof().df} degrees of freedom")

# %% [markdown]
# The model fits well, but the standard errors of $\sigma$ and the intercepts are larger than the
# estimates. With $\sigma$ held at its estimate, those of the intercepts shrink about 18-fold.
#
# Table 2 shows why. With $\sigma$ free (below the diagonal) the estimates are almost perfectly
# correlated; with it fixed (above) they are nearly independent.

# %%
below, above = (in_symbols(in_symbols(res.identification().param_corr).T) for res in (free, held))
print(below.where(np.tri(7, dtype=bool), above).round(3))
for label, res in ("sigma free", free), ("sigma fixed", held):
    report = res.identification()
    print(f"{label}: {report.status}, condition number {report.condition_number:.1f}")

# %% [markdown]
# The paper's condition numbers are 179.5 and 5.2.
#
# ## Why $\sigma$ is lost
#
# Think of infection as a latent response $y^* = \beta + \alpha + \text{error}$ passing zero. A
# yes or no says nothing about the scale of $y^*$. Under probit, $y^*$ is normal, so four thresholds
# and two correlations are all that the data can hold: six figures for seven parameters. No fit is
# needed to see it.

# %%
print(normal_model("probit").identification().summary())

# %% [markdown]
# Under logit, $\sigma$ also sets how much of $y^*$ is normal and how much logistic. The two are so
# alike that the data hardly notice.
#
# ## Figure 1, and the true profile
#
# The paper moves $\sigma$ while the other parameters keep the thresholds and correlations of the
# latent responses, which is what `match_moments` does. That needs $\rho_1 \le 1$, and so a
# $\sigma$ of at least 1.35 (equation 14).

# %%
rho = free.latent_moments().corr.loc["y1", "y2"]
least = np.sqrt(rho / (1 - rho) * np.pi**2 / 3)
print(f"The least sigma is {least:.3f}")
try:
    normal_model("logit", sigma=1.2).match_moments(free)
except ValueError as error:
    print(error)

# %% [markdown]
# That curve is an upper bound on the profile, in which the other parameters are estimated again
# at each $\sigma$. We compute both with the default integration, which checks its own accuracy.

# %%
accurate = fit_and_show_warnings(normal_model("logit"))
saturated = accurate.llf + accurate.gof().g2 / 2

sigmas = [least + 0.001, 1.5, 1.75, 2, 2.5, 3, 4.06, 5, 6.5, 8]
models = [normal_model("logit", sigma) for sigma in sigmas]
profile = accurate.profile("sd[y1]", sigmas)
loglikes = {
    "moments kept": [model.loglike(model.match_moments(free)) for model in models],
    "profile": profile.table["llf"].to_numpy(),
}
deviance = 2 * (saturated - pd.DataFrame(loglikes, index=pd.Index(sigmas, name="sigma")))
print(deviance.round(3))

bpn = normal_model("probit", sigma=2).fit()
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
deviance.plot(ax=left, marker="o", markersize=4, xlabel=r"$\sigma$", ylabel="$G^2$")
left.axhline(bpn.gof().g2, color="grey", linestyle="--", label="probit model")
left.set_title("Figure 1")
left.legend()
whole = accurate.profile("sd[y1]")
whole.plot(ax=right)
right.set_title("The whole profile")
print("95% interval for sigma: {:.2f} to {}".format(*whole.conf_int()))

# %% [markdown]
# Over the paper's whole range, the deviance changes by well under 1, where 3.84 would be needed to
# reject a value. The data do rule out a $\sigma$ below 0.9, but they set no upper limit.
#
# **The first published figure that does not hold is $\hat\sigma = 4.06$.** The profile has no
# minimum there. It falls steadily towards the probit model's 6.256, as the normal part of $y^*$
# swamps the logistic part. Twenty fixed points grow too coarse as $\sigma$ rises, and their error
# makes the minimum that both papers found. The default fit's own estimate is only the place where
# it stopped gaining.
#
# ## Table 3: one factor in place of four effects
#
# Give each person one frailty with variance $\psi$, which loads 1 on the first three outbreaks and
# $\lambda_4$ on the last. With a logit link this is the FSL model, and with probit the FSP.


# %%
def factor_fit(link):
    return lv.FactorModel.from_formula(
        FORMULA,
        flu,
        factors={"frailty": "y1 + y2 + y3 + y4"},
        family="binomial",
        link=link,
        identify="first",
        constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1",
        freq_weights="count",
    ).fit()


def table3(res):
    table = pd.DataFrame({"estimate": res.params, "std err": res.bse})
    table.loc["var[frailty]"] = res.variances.loc["var[frailty]"]
    table.loc["G2", "estimate"] = res.gof().g2
    labels = {f"y{r}:Intercept": f"gamma{r}" for r in range(1, 5)}
    labels |= {"var[frailty]": "psi", "loading[frailty,y4]": "lambda4", "G2": "G2"}
    return table.loc[list(labels)].rename(index=labels)


fsl, fsp = factor_fit("logit"), factor_fit("probit")
print(pd.concat({"FSL": table3(fsl), "FSP": table3(fsp)}, axis=1).round(3))

# %% [markdown]
# The estimates and standard errors are the paper's. **The second figure that does not hold is the
# FSL model's $G^2$**, printed as 6.58. It is 6.535, at the paper's own estimates too:

# %%
published = [-1.95, -2.15, -2.29, -1.88, -0.54, np.sqrt(1.71)]
print(f"G2 at the published estimates: {2 * (saturated - fsl.model.loglike(published)):.3f}")

# %% [markdown]
# ## The same moments, and the mappings between the models
#
# All three models give the latent responses nearly the same thresholds and correlations.


# %%
def moments(res):
    thresholds, corr = res.latent_moments()
    return {**thresholds, "corr y1, y2": corr.loc["y1", "y2"], "corr y1, y4": corr.loc["y1", "y4"]}


print(pd.DataFrame({"BLN": moments(free), "FSL": moments(fsl), "FSP": moments(fsp)}).round(2))

# %% [markdown]
# So one model's parameters translate into another's, by the paper's equations 23 to 26. Between
# the probit models the translation gives the other's own estimates. Between the logit models it
# comes close.

# %%
mappings = {
    "BPN from FSP": bpn.model.match_moments(fsp),
    "BPN fitted": bpn.params,
    "BLN from FSL": held.model.match_moments(fsl),
    "BLN fitted": held.params,
}
print(in_symbols(pd.DataFrame(mappings)).dropna().round(2))

# %% [markdown]
# The paper calls the first pair equivalent and the second empirically equivalent. A random
# intercept, which gives the fourth outbreak the same loading as the others, is neither.

# %%
intercept = fsl.model.constrain("loading[frailty,y4] = 1").fit()
print("BPN and FSP:", lv.equivalence(bpn, fsp).status)
print("Random intercept and FSL:", lv.equivalence(intercept, fsl).status)
print(lv.equivalence(held, fsl))
print(lv.compare({"BLN": free, "FSL": fsl, "FSP": fsp, "random intercept": intercept}).round(2))
print("LR = {:.1f}, p = {:.1g}, df = {}".format(*fsl.compare_lr_test(intercept)))

# %% [markdown]
# ## The reply: the leading crowd
#
# Coull and Agresti answered that correlated effects are sound, and easy to read, when the data can
# identify them. In their example, schoolboys were asked twice whether they belonged to the "leading
# crowd", and twice about their attitude to it (Coleman 1964). Each effect now shows in two
# responses, and the correlation between those fixes its standard deviation.

# %%
crowd = lv.FactorModel.from_formula(
    "mem1 + att1 + mem2 + att2 ~ 1",
    lv.datasets.load_leading_crowd(),
    family="binomial",
    factors={"membership": "mem1 + mem2", "attitude": "att1 + att2"},
    identify="first",
    constraints="loading[membership,mem2] = 1, loading[attitude,att2] = 1",
    freq_weights="count",
).fit()
print(crowd.identification().status)
print(pd.DataFrame({"estimate": crowd.params, "std err": crowd.bse}).tail(3).round(2))
print(crowd.gof())

# %% [markdown]
# ## The answer
#
# The leading-crowd model is identified and fits. Boys differ twice as much in membership as in
# attitude, and the two correlate weakly, at 0.32, as the reply says.
#
# The influenza data, with one yes or no for each effect, cannot give $\sigma$. What they do
# determine is that latent liability correlates about 0.36 among the first three outbreaks and
# -0.21 with the fourth. Report those figures, or the one-factor model that expresses them.

# %% [markdown]
# # Are some people prone to influenza?
#
# Haber (1986) recorded whether each of 263 people in Michigan was infected in the outbreaks of
# 1977, 1978, 1980 and 1981. If some people are frailer than others, infection in one outbreak
# should go with infection in the next. Rabe-Hesketh and Skrondal (2001, *Biometrics* 57) asked this
# with a one-factor model, and this tutorial reproduces their Table 3.
#
# The data have a row for each pattern of infections, with the number of people who showed it.

# %%
import pandas as pd

import lvmodels as lv

flu = lv.datasets.load_influenza()
print(flu.head())

# %% [markdown]
# ## The model
#
# Person $s$ has a frailty $\eta_s \sim N(0, \psi)$, and is infected in outbreak $r$ with a
# probability whose logit, or probit, is $\gamma_r + \lambda_r \eta_s$.
#
# `identify="first"` sets the frailty's scale by fixing $\lambda_1 = 1$. The constraints give the
# next two outbreaks the same loading, and leave $\lambda_4$ free. They use the names that the
# summary prints.


# %%
def fit(link):
    return lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1",
        flu,
        factors={"frailty": "y1 + y2 + y3 + y4"},
        family="binomial",
        link=link,
        identify="first",
        constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1",
        freq_weights="count",
    ).fit()


fits = {"logit": fit("logit"), "probit": fit("probit")}
print(fits["logit"].summary())

# %% [markdown]
# The header is the first check. The fit converged, it counts 263 people, and a finer rule of
# integration would leave the estimates where they are.
#
# ## Table 3
#
# The paper reports the frailty's variance $\psi$ in place of its standard deviation. `variances`
# has it, with its standard error.


# %%
def estimates(res):
    table = pd.DataFrame({"estimate": res.params, "std err": res.bse})
    table.loc["var[frailty]"] = res.variances.loc["var[frailty]"]
    labels = {f"y{r}:Intercept": f"gamma{r}" for r in range(1, 5)}
    labels |= {"var[frailty]": "psi", "loading[frailty,y4]": "lambda4"}
    return table.loc[list(labels)].rename(index=labels)


table3 = pd.concat({link: estimates(res) for link, res in fits.items()}, axis=1)
print("\nTable 3 of Rabe-Hesketh and Skrondal (2001)")
print(table3.round(2))

for link, res in fits.items():
    print(f"G2 of the {link} model: {res.gof().g2:.3f}")

# %% [markdown]
# Every estimate and standard error agrees with the paper to the two decimals that it prints. So
# does the probit model's deviance $G^2$. For the logit model the paper prints 6.58, but its own
# estimates give the value shown here. On 9 degrees of freedom, both models fit well.
#
# ## The answer
#
# People do differ. On the logit scale the frailty has a standard deviation of 1.3, so one standard
# deviation multiplies the odds of infection in each of the first three outbreaks by about 3.7.
#
# The fourth outbreak is another matter. Its loading is negative, as if earlier infection protected
# against it, though its interval includes zero. It is clearly not 1, so a random intercept, which
# gives every outbreak the same loading, would be the wrong model:

# %%
print(fits["logit"].t_test("loading[frailty,y4] = 1"))

"""What to write here for the functions and keywords of R and statsmodels."""

import ast
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

_WEIGHTS = (
    "Say which kind they are: freq_weights= for counts of identical rows, sampling_weights= for "
    "inverse probabilities of selection, or trials= for the denominators of binomial counts."
)
_RANDOM_TERMS = "Write random effects in the formula, as in 'y ~ x + (1 + x | g)'."
MODEL_KEYWORDS = {
    "vc_formula": (
        "Write each variance component in the formula: with groups='g', {'a': '0 + C(a)'} is "
        "(1 | g:a), and {'x': '0 + x'} is (0 + x | g). Add (1 | g) for the groups' own intercept."
    ),
    "vc_formulas": "Write each variance component in the formula: '0 + C(g)' is (1 | g).",
    "weights": _WEIGHTS,
    "var_weights": "For a variance of sigma**2 / w, use scale='np.log(w)' with "
    "constraints='scale[np.log(w)] = -0.5'.",
    "groups": "For clusters of subjects, use latent=[lv.Latent(name, groups=column)].",
    "cov_struct": "For correlated errors use residual=, as in 'ar1(visit | id)', or add (1 | id).",
    "correlation": "Use residual=, as in 'ar1(visit | id)' or 'exp(time | id)'.",
    **dict.fromkeys(["ziformula", "exog_infl"], "Use inflation=, as in inflation='1' or 'x'."),
    "distr": "Use family='ordinal' with link='logit' or 'probit'.",
    **dict.fromkeys(["exog_re", "exog_vc", "random"], _RANDOM_TERMS),
    **dict.fromkeys(["reml", "cov_type", "cov_kwds", "start_params"], "Pass it to fit()."),
    **dict.fromkeys(["use_sparse", "use_sqrt", "hasconst"], "Leave it out."),
}
FIT_KEYWORDS = {
    "method": "Leave it out: the optimiser is always Newton's method. integration= chooses the "
    "rule for the integrals, starts= tries more starting points, and fit_mcem() is Monte Carlo EM.",
    "nAGQ": "Use integration='adaptive' with points=, or integration='laplace'.",
    "REML": "Write reml=.",
    "use_t": "Use ddf= to choose between t and normal tests.",
    "free": "Fix parameters with constraints= in from_formula.",
    "weights": f"Weights belong to from_formula. {_WEIGHTS}",
    **dict.fromkeys(
        ["tol", "gtol", "xtol", "ftol", "full_output", "retall", "callback", "skip_hessian"],
        "Leave it out. The results have converged, and maxiter= limits the steps.",
    ),
}


class ForeignKeyword(TypeError, ValueError):
    """A TypeError, as for any unknown keyword, and a ValueError, as for any bad input."""


def advising(keywords: Mapping[str, str]) -> Callable[[Method], Method]:
    """Make a method answer those of these keywords that it lacks with their advice."""

    def decorate(method: Method) -> Method:
        foreign = keywords.keys() - signature(method).parameters.keys()

        @wraps(method)
        def checked(*arguments: Any, **named: Any) -> Any:
            for name in named:
                if name in foreign:
                    raise ForeignKeyword(
                        f"{method.__qualname__} takes no {name}=. {keywords[name]}"
                    )
            return method(*arguments, **named)

        return cast(Method, checked)

    return decorate


def function_advice(name: str, call: ast.Call) -> str:
    """For a formula's call of a function that is not defined."""
    texts = [ast.unparse(argument) for argument in call.args]
    x = texts[0] if texts else "x"
    sizes = [*call.args[1:], *(k.value for k in call.keywords if k.arg in ("degree", "df"))]
    size = next((n.value for n in sizes if isinstance(n, ast.Constant)), None)
    match name:
        case "poly":
            base = x if x.isidentifier() else f"({x})"
            powers = range(2, min(size, 9) + 1) if isinstance(size, int) else [2]
            terms = [x if x.isidentifier() else f"I({x})", *(f"I({base}**{k})" for k in powers)]
            return f"Write {' + '.join(terms)}, which gives the same fit with raw coefficients."
        case "ns" | "rcs" | "s":
            df = size if isinstance(size, int) else 3
            return f"For a natural cubic spline, write cr({x}, df={df}, constraints='center')."
        case "cbind" | "mvbind":
            left = " + ".join(text if text.isidentifier() else f"I({text})" for text in texts)
            items = f"For items, write '{left} ~ ...' in FactorModel or LatentClassModel."
            counts = f"For successes + failures, write '{left} ~ ...' with family='binomial'. "
            return counts * (len(texts) == 2) + items
        case "factor" | "ordered":
            return f"Write C({x})."
        case "relevel":
            return f"Write C({x}, Treatment(reference))."
        case "interaction":
            return f"Write {':'.join(texts)}."
        case "ifelse":
            return f"Write np.where({', '.join(texts)})."
        case "us" | "ar1" | "ar1h" | "cs" | "csh" | "toep" | "toeph":
            return f"Pass residual='{ast.unparse(call)}'."
        case "offset":
            return "Pass offset=column."
    return "Import it, or use NumPy's, as in np.log(x)."

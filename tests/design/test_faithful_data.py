"""Labels, orders and formulas are read as their users mean them, and saved as they were."""

import datetime as dt
import io
import pickle
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import joblib
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from dateutil import tz
from pytest import approx
from scipy.stats import norm
from statsmodels.tools.sm_exceptions import SpecificationWarning

import lvmodels as lv
from lvmodels.data.responses import _stray_codes

mixed = lv.GLLAMM.from_formula
BASIC = "y ~ x + (1 | g)"


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    g, x = np.arange(120) // 10, rng.normal(size=120)
    y = x + rng.normal(size=12)[g] + rng.normal(size=120)
    return pd.DataFrame({"y": y, "x": x, "g": g, "a": np.arange(120) % 3, "b": (y > 0) * 1})


def reloaded(res, **options):
    file = io.BytesIO()
    res.save(file, **options)
    return pickle.loads(file.getvalue()), file.getvalue()


@pytest.mark.parametrize("base", [12 * 10**17, 2**63 + 5])
@pytest.mark.parametrize("form", ["polars", "arrow", "dict", "decimal", "argument"])
def test_large_labels_with_a_gap_stay_apart(data, base, form):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    labels = [None] + [base + g for g in data.g.tolist()[1:]]
    column = pl.Series(labels, dtype=pl.UInt64)
    polars = pl.from_pandas(data).with_columns(g=column)
    table = {
        "arrow": pa.table(polars.to_arrow()),
        "dict": data.to_dict("list") | {"g": labels},
        "decimal": data.assign(g=[label and Decimal(label) for label in labels]),
    }.get(form, polars)
    model = mixed("y ~ x", data, groups=column) if form == "argument" else mixed(BASIC, table)
    assert reloaded(model.fit())[0].latent_scores().mean.index.tolist() == sorted({*labels[1:]})


@pytest.mark.parametrize(("base", "dtype"), [(1e18, float), (2e7, "float32")])
def test_labels_that_lost_digits_are_refused(data, base, dtype):
    with pytest.raises(ValueError, match="'g'.*lost their last digits"):
        mixed(BASIC, data.assign(g=(data.g + base).astype(dtype)))


@pytest.mark.parametrize("ordered", [True, False])
def test_categories_keep_their_order_through_arrow(data, ordered):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    names = ["well", "dead"]
    table = pa.table(data.assign(b=pd.Categorical.from_codes(data.b, names, ordered)))
    enum = pl.Series([names[b] for b in data.b], dtype=pl.Enum(names))
    polars = pl.from_pandas(data).with_columns(b=enum)
    for given in (table, table.to_pandas(types_mapper=pd.ArrowDtype), polars):
        assert list(mixed("b ~ x", given, family="binomial").endog) == list(data.b)


@pytest.mark.parametrize(
    ("answers", "codes"),
    [
        ([1, 2, 3, 4, 5], [99]),
        ([1, 2, 3, 4, 5], [-9, -8, 998, 999]),
        ([1, 2, 3, 4], [7, 9]),
        ([1, 2, 3, 4, 5], [-1]),
        ([1, 2, 3, 4, 5, 6, 7], [9]),
        ([-2, -1, 0, 1, 2], [-9]),
        ([*range(11)], [77, 88]),
        ([1, 2, 4, 5], [99]),
        ([1, 2, 4, 8], []),
        ([1, 2, 3, 4, 5, 7], []),
        ([-3, -2, -1, 1, 2, 3], []),
        ([0, 33, 66, 99], []),
    ],
)
def test_codes_are_told_from_answers(answers, codes):
    assert _stray_codes(np.array(answers + codes, dtype=float)) == codes


def test_a_code_is_named_unless_it_is_declared(data):
    data.loc[::9, "a"] = 99
    with pytest.warns(SpecificationWarning, match="'a' include 99"):
        mixed("a ~ x", data, family="ordinal")
    mixed("a ~ x", data.assign(a=pd.Categorical(data.a, ordered=True)), family="ordinal")


@pytest.mark.parametrize("labels", [list("edcba"), [1, 2, 3, 4, 5]])
def test_ordered_labels_count_successes_from_an_unused_first(data, labels):
    counts = data.assign(k=1 + data.a + data.b)
    named = data.assign(k=pd.Categorical.from_codes(counts.k, labels, ordered=True))
    one, other = (
        mixed("k ~ x + (1 | g)", d, family="binomial", trials=4).fit() for d in (counts, named)
    )
    assert other.llf == approx(one.llf)
    scores = reloaded(other, remove_data=True)[0].latent_scores(data=named).mean
    assert scores.to_numpy() == approx(one.latent_scores().mean.to_numpy())


@pytest.mark.parametrize("terms", ["x + x**2", "x*x", "a:x:x", "np.exp(x)**3", "(x + x**2 | g)"])
def test_a_power_that_patsy_would_drop_is_refused(data, terms):
    with pytest.raises(ValueError, match=r"I\(.*\*\*\d\)"):
        mixed(f"y ~ {terms}", data)


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("x + ((1 | g) + (0 + x | g))", "x + (x || g)"),
        ("(0 + x + ((1 | (g)))) + a", "0 + x + a + (1 | g)"),
        ("(x + a)**2 + (1 | b:(a:g)) + (1 | (g/a))", "x * a + (1 | b:a:g) + (1 | g/a)"),
    ],
)
def test_extra_parentheses_change_nothing(data, written, plain):
    assert mixed(f"y ~ {written}", data).param_table.equals(mixed(f"y ~ {plain}", data).param_table)


@pytest.mark.parametrize(
    ("formula", "options", "advice"),
    [
        ("y ~ poly(x, 3)", {}, "x + I(x**2) + I(x**3)"),
        ("y ~ ns(x, df=4)", {}, "cr(x, df=4, constraints='center')"),
        ("cbind(a, 2 - a) ~ x", {"family": "binomial"}, "a + I(2 - a) ~"),
        ("cbind(a, b, g) ~ x", {}, "'a + b + g ~ ...' in FactorModel"),
        ("a ~ x", {"family": "nbinom2"}, "family='negbin'"),
        ("b ~ x", {"family": "2PL"}, "family='binomial'"),
        ("y ~ x", {"vc_formula": {}}, "(1 | g:a)"),
        ("y ~ x", {"weights": "a"}, "freq_weights="),
    ],
)
def test_other_programs_words_get_advice(data, formula, options, advice):
    with pytest.raises(ValueError) as refusal:
        mixed(formula, data, **options)
    assert advice in str(refusal.value)


def test_row_weights_are_scaled_by_default_within_latent_clusters(data):
    data = data.assign(w=1.0 + data.a + data.g, v=1.0 + data.g)
    data["scaled"] = data.w / data.groupby("g").w.transform("mean")
    raw = mixed(BASIC, data, sampling_weights="scaled", weight_scaling=None).fit()
    with pytest.warns(SpecificationWarning, match="discards the differences"):
        assert mixed(BASIC, data, sampling_weights="w").fit().llf == approx(raw.llf)
    mixed(BASIC, data, sampling_weights="scaled")
    mixed(BASIC, data, sampling_weights={None: "w", "g": "v"})
    slope = np.polyfit(data.x, data.y, 1, w=np.sqrt(data.w))[0]
    assert mixed("y ~ x", data, sampling_weights={None: "w"}).fit().params["x"] == approx(slope)


LABELS = {
    "uuid": lambda k: uuid.UUID(int=k),
    "period": lambda k: pd.Period("2000-01", "M") + k,
    "quarter": lambda k: pd.Period("2000Q1") + k,
    "interval": lambda k: pd.Interval(k, k + 1),
    "bytes": lambda k: bytes([k, 255]),
    "decimal": lambda k: Decimal(k) / 10,
    "timedelta": lambda k: pd.Timedelta(days=k),
    "tuple": lambda k: ("a", k, dt.date(2000, 1, 1 + k)),
    "time": lambda k: dt.time(k),
    "dateutil": lambda k: pd.Timestamp(2000, 1 + k, 1, tz=tz.gettz("Europe/London")),
    "offset": lambda k: pd.Timestamp(2000, 1 + k, 1, tz=tz.tzoffset("ours", 5400)),
    "rule": lambda k: pd.Timestamp(2000, 1 + k, 1, tz=tz.tzlocal()),
}


@pytest.mark.parametrize("dtype", [None, "category"])
@pytest.mark.parametrize("kind", LABELS)
def test_labels_keep_their_type_in_a_file(data, kind, dtype):
    labels = pd.Series([LABELS[kind](k) for k in data.g.tolist()], dtype=dtype)
    data = data.assign(g=labels).set_axis(pd.Index(labels.array, tupleize_cols=False))
    res = mixed(BASIC, data).fit()
    loaded, _ = reloaded(res)
    clusters = loaded.latent_scores().mean.index.tolist()
    assert clusters == labels.tolist()[::10] and type(clusters[0]) is type(labels[0])
    assert loaded.fittedvalues.index.tolist() == labels.tolist()
    assert loaded.predict(data).to_numpy() == approx(res.predict(data).to_numpy())


def test_the_clustering_column_and_distributions_survive_loading(data):
    names = {"norm": norm, "density": norm.pdf}
    model = mixed("y ~ norm.cdf(x) + density(x)", data, eval_env=names)
    res = model.fit(cov_type="cluster", cov_kwds={"groups": "g"})
    loaded, _ = reloaded(res)
    assert loaded.model.fit(cov_type="cluster", cov_kwds={"groups": "g"}).bse.equals(res.bse)
    assert loaded.predict(data[:3]).equals(res.predict(data[:3]))


SECRETS = np.arange(12) ** 2 + 0.123456789
CALLER = {
    "wealth": {f"PRIVATE{k}": float(value) for k, value in enumerate(SECRETS)},
    "secrets": SECRETS,
    "chosen": ["PRIVATE1", "PRIVATE2"],
    "who": "PRIVATE3",
    "dose": {0: 0.0, 1: 2.5, 2: 10.0},
    "knots": [-0.5, 0.5],
    "order": [2, 1, 0],
}


@pytest.mark.parametrize(
    ("term", "predicts"),
    [
        ("g.map(wealth)", False),
        ("alias.map(wealth)", False),
        ("I(secrets[number])", False),
        ("g.isin(chosen)", False),
        ("I(alias == who)", False),
        ("g.cat.codes", False),
        ("I(x - np.mean(secrets))", True),
        ("a.map(dose)", True),
        ("bs(x, knots=knots)", True),
        ("C(a, levels=order)", True),
    ],
)
def test_remove_data_keeps_only_what_is_about_nobody(data, term, predicts):
    names = "PRIVATE" + data.g.astype(str)
    ordered = pd.Categorical(names, ordered=True) if ".cat" in term else names
    data = data.assign(number=data.g, alias=names, g=ordered)
    res = mixed(f"y ~ {term} + (1 | g)", data, eval_env=CALLER).fit()
    bare, content = reloaded(res, remove_data=True)
    assert b"PRIVATE" not in content and SECRETS[5].tobytes() not in content
    assert str(bare.summary()) == str(res.summary())
    if predicts:
        again = reloaded(bare, remove_data=True)[0]
        assert again.predict(data).to_numpy() == approx(res.predict(data).to_numpy())
    else:
        with pytest.raises(ValueError, match="went with the data"):
            bare.predict(data)


def test_remove_data_leaves_no_label_of_a_sandwichs_clusters(data):
    data["h"] = "PRIVATE" + (data.g // 2).astype(str)
    model = mixed("y ~ I(h == who) + (1 | g)", data, eval_env=CALLER)
    res = model.fit(cov_type="cluster", cov_kwds={"groups": "h"})
    assert b"PRIVATE" not in reloaded(res, remove_data=True)[1]


@pytest.mark.parametrize("form", ["({:.2f})", "{:.2f}-", "−{:.2f}"])
def test_a_spreadsheets_negatives_are_not_taken_for_categories(data, form):
    text = [f"{x:.2f}" if x > 0 else form.format(-x) for x in data.x]
    with pytest.raises(ValueError, match=r"stored as text: '(\(|−|[\d.]+-)"):
        mixed(BASIC, data.assign(x=text))


def test_fits_on_threads_leave_the_process_as_it_was(data):
    def job(_):
        return mixed("y ~ I(x - x.mean()) + (1 | g)", data).fit().llf

    job(0)
    with threadpoolctl.threadpool_limits(2):
        before = list(warnings.filters), threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(job, range(24)))) == 1
        assert (warnings.filters, threadpoolctl.threadpool_info()) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_multiprocessing_backend_gives_the_same_results(data):
    def results():
        res = mixed(BASIC, data).fit(starts=3)
        return [res.llf, *res.bootstrap(4, rng=0).bse, *res.profile("x").table["llf"]]

    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        shared = results()
    assert shared == approx(results())


@pytest.mark.parametrize("cell, rows", [("#DIV/0!", 9), ("#VALUE!", 9), ("about 3", 1)])
def test_a_spoilt_cell_does_not_turn_a_few_numbers_into_categories(cell, rows):
    frame = pd.DataFrame({"y": np.sin(np.arange(50)), "x": list("12345") * 10})
    frame.loc[: rows - 1, "x"] = cell
    with pytest.raises(ValueError, match=f"'x' holds numbers stored as text.*beside '{cell}'"):
        lv.GLLAMM.from_formula("y ~ x", frame)
    frame.loc[:8, "x"] = "6 or more"
    assert "x[T.6 or more]" in lv.GLLAMM.from_formula("y ~ x", frame).param_table.index

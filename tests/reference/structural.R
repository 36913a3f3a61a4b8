# Observed mediators, modification indices, and tests of fit by level and by group, from lavaan and
# mirt. Run from the repository's root: Rscript tests/reference/structural.R
suppressMessages({library(lavaan); library(mirt)})

object <- function(x) paste0("{", paste0('"', names(x), '": ', x, collapse = ", "), "}")
numbers <- function(x) object(setNames(signif(as.numeric(x), 8), names(x)))
measures <- function(fit, extra = c()) {
  numbers(fitMeasures(fit, c("logl", "npar", "chisq", "df", "rmsea", "cfi", "tli", extra)))
}
indices <- function(fit, groups = "") {
  table <- modindices(fit, op = c("=~", "~~"))
  table <- table[table$op == "=~" | table$lhs %in% lavNames(fit, "ov.nox") &
                 table$rhs %in% lavNames(fit, "ov.nox"), ]
  names <- sprintf("%s[%s,%s]%s", ifelse(table$op == "=~", "loading", "corr"), table$lhs, table$rhs,
                   if (is.null(table$group)) "" else groups[table$group])
  numbers(setNames(table$mi, names))
}
solution <- function(fit) {
  raw <- parameterEstimates(fit)
  std <- standardizedSolution(fit)
  keep <- raw$op %in% c("=~", "~")
  names <- sprintf("%s[%s,%s]", ifelse(raw$op == "=~", "loading", "path"), raw$lhs, raw$rhs)
  rows <- sprintf("[%.8g, %.8g, %.8g, %.8g]", raw$est, raw$se, std$est.std, std$se)
  object(c(fit = measures(fit), table = object(setNames(rows, names)[keep]),
           r2 = numbers(lavInspect(fit, "r2")), mi = indices(fit)))
}

# Gaps in a mediator, an outcome and an indicator, besides those that the data have.
people <- psych::bfi[1:700, ]
people$C4[seq(3, 700, by = 5)] <- NA
people$C5[seq(2, 700, by = 7)] <- NA
people$N1[seq(1, 700, by = 9)] <- NA
fitted <- function(model, ...) {
  sem(model, people, missing = "ml", std.lv = TRUE, auto.cov.y = FALSE, ...)
}
cases <- list(
  mediated = solution(fitted("f =~ N1 + N2 + N3 + N4; C4 ~ f + age; C5 ~ C4 + f + age")),
  parallel = solution(fitted("C1 + C4 ~ age + gender; C5 ~ C1 + C4 + age; C1 ~~ C4")),
  indicator = solution(fitted("f =~ N1 + N2 + N3 + N4; C4 ~ N1 + f; N2 ~ age; C4 ~~ N4")),
  factor = solution(fitted("f =~ N1 + N2 + N3 + N4; C4 ~ age; f ~ C4 + gender"))
)

two <- "f =~ N1 + N2 + N3 + N4; g =~ C1 + C2 + C4 + C5"
scalar <- function(...) {
  cfa(two, people, group = "gender", group.label = 1:2, missing = "ml",
      group.equal = c("loadings", "intercepts"), ...)
}
cases$groups <- measures(scalar())
cases$groups_scaled <- measures(scalar(estimator = "MLR"), "chisq.scaled")
cases$groups_mi <- indices(
  cfa(two, people, group = "gender", group.label = 1:2, missing = "ml"), c("@1", "@2"))
tests <- lavTestScore(scalar(information = "expected"))$uni
table <- parTable(scalar())
row <- table[match(tests$lhs, table$plabel), ]
cases$shared_mi <- numbers(setNames(tests$X2, ifelse(
  row$op == "~1", paste0(row$lhs, ":Intercept@2"), sprintf("loading[%s,%s]@2", row$lhs, row$rhs))))

pupils <- as.data.frame(nlme::bdf)
pupils$IQ <- pupils$IQ.perf
levels <- "level: 1
           w =~ aritPRET + aritPOST + langPRET + langPOST
           w ~ IQ
           level: 2
           b =~ aritPRET + aritPOST + langPRET + langPOST"
clustered <- function(model, ...) {
  sem(model, pupils, cluster = "schoolNR", em.h1.args = list(tol = 1e-9, max_iter = 20000), ...)
}
cases$levels <- measures(clustered(sub("w ~ IQ", "", levels)), "srmr")
cases$levels_covariate <- measures(clustered(levels))
cases$levels_scaled <- measures(clustered(sub("w ~ IQ", "", levels), estimator = "MLR"), "chisq.scaled")

answers <- na.omit(psych::bfi[c("C1", "C2", "C3", "C4", "C5", "gender")])
# mirt does not weight the slopes of shared parameters by group size, so the sizes are equal.
answers <- do.call(rbind, lapply(split(answers, answers$gender), head, 800))
graded <- multipleGroup(answers[1:5], 1, factor(answers$gender), verbose = FALSE, TOL = 1e-6,
                        technical = list(NCYCLES = 5000),
                        invariance = c("slopes", "intercepts", "free_means", "free_var"))
cases$graded <- numbers(unlist(M2(graded, type = "C2")))

cases$version <- sprintf('"lavaan %s, mirt %s"', packageVersion("lavaan"), packageVersion("mirt"))
writeLines(c("{", paste0('"', names(cases), '": ', cases, collapse = ",\n"), "}"),
           "tests/reference/structural.json")

# Limited-information fit statistics from mirt, on its own data sets.
# Run from the repository's root: Rscript tests/reference/mirt_m2.R
suppressMessages(library(mirt))

fit <- function(data, model, ...) {
  mirt(data, model, verbose = FALSE, TOL = 1e-8, quadpts = 61, technical = list(NCYCLES = 20000), ...)
}
record <- function(model, type) {
  found <- M2(model, type = type, quadpts = 61)
  c(llf = extract.mirt(model, "logLik"), g2 = extract.mirt(model, "G2"),
    df = extract.mirt(model, "df"), m2 = found[[1]], m2_df = found$df, rmsea = found$RMSEA,
    rmsea_low = found$RMSEA_5, rmsea_high = found$RMSEA_95)
}
counts <- function(data) {
  table <- aggregate(list(count = rep(1, nrow(data))), as.data.frame(data), sum)
  sprintf("[%s]", paste0("[", apply(table, 1, paste, collapse = ","), "]", collapse = ","))
}

lsat7 <- expand.table(LSAT7)
cases <- list(
  lsat7_2pl = record(fit(lsat7, 1), "M2"),
  lsat7_rasch = record(fit(lsat7, 1, itemtype = "Rasch"), "M2"),
  science_graded = record(fit(Science, 1), "C2")
)
text <- sapply(cases, function(x) paste0('"', names(x), '": ', signif(x, 9), collapse = ", "))
writeLines(c(
  "{",
  sprintf('"version": "mirt %s",', packageVersion("mirt")),
  sprintf('"%s": {%s},', names(cases), text),
  sprintf('"lsat7": %s,', counts(lsat7)),
  sprintf('"science": %s', counts(Science)),
  "}"
), "tests/reference/mirt_m2.json")

# The chi-square test and indices of fit from lavaan, for Holzinger and Swineford's tests.
# Run from the repository's root: Rscript tests/reference/lavaan_fit.R
suppressMessages(library(lavaan))

pupils <- HolzingerSwineford1939[c(paste0("x", 1:9), "sex", "ageyr")]
gaps <- pupils
for (item in 1:9) gaps[seq(item, 301, by = item + 3), item] <- NA
model <- "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
mimic <- paste(model, "; visual + textual + speed ~ sex + ageyr")

measures <- c("chisq", "df", "pvalue", "rmsea", "rmsea.ci.lower", "rmsea.ci.upper", "cfi", "tli",
              "srmr_bentler_nomean")
record <- function(...) fitMeasures(cfa(..., meanstructure = TRUE), measures)
cases <- list(
  complete = record(model, pupils),
  gaps = record(model, gaps, missing = "ml"),
  mimic = record(mimic, pupils),
  mimic_gaps = record(mimic, gaps, missing = "ml")
)
text <- sapply(cases, function(x) paste0('"', names(x), '": ', signif(x, 9), collapse = ", "))
rows <- paste0("[", apply(signif(pupils, 8), 1, paste, collapse = ","), "]", collapse = ",")
writeLines(c(
  "{",
  sprintf('"version": "lavaan %s",', packageVersion("lavaan")),
  sprintf('"%s": {%s},', names(cases), text),
  sprintf('"pupils": [%s]', rows),
  "}"
), "tests/reference/lavaan_fit.json")

# The three-parameter model from mirt, with free guesses and with guesses of 0.2.
# Run from the repository's root: Rscript tests/reference/guessing.R
suppressMessages({library(mirt); library(jsonlite)})

set.seed(3)
a <- c(1.6, 2.2, 1.9, 2.5, 1.5, 2.0, 1.8)
data <- simdata(a, -a * c(-0.2, 0.3, 0.6, 0.9, 0.4, 1.2, 0), 20000, "3PL",
                guess = c(0.2, 0.15, 0.25, 0.2, 0.1, 0.2, 0.25))
counts <- aggregate(list(count = rep(1, nrow(data))), as.data.frame(data), sum)
patterns <- as.matrix(counts[, 1:7])

described <- function(...) {
  fit <- mirt(data, 1, ..., quadpts = 121, TOL = 1e-9, SE = TRUE, SE.type = "Oakes",
              verbose = FALSE, technical = list(NCYCLES = 50000))
  table <- coef(fit, IRTpars = TRUE, printSE = TRUE)[1:7]
  scores <- function(method) fscores(fit, method = method, response.pattern = patterns, quadpts = 121)
  list(llf = extract.mirt(fit, "logLik"),
       items = t(sapply(table, function(own) own["par", 1:3])),
       se = t(sapply(table, function(own) own["SE", 1:3])),
       information = testinfo(fit, matrix(c(-1, 0, 1.5))),
       item_fit = itemfit(fit)$S_X2,
       eap = scores("EAP")[, c("F1", "SE_F1")], wle = scores("WLE")[, "F1"])
}
cases <- list(patterns = apply(patterns, 1, paste, collapse = ""), counts = counts$count,
              free = described(itemtype = "3PL"), fixed = described(itemtype = "2PL", guess = 0.2))
write(toJSON(cases, digits = I(9), auto_unbox = TRUE, na = "null"), "tests/reference/guessing.json")

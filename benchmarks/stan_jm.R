# rstanarm's stan_jm on a workload with one Gaussian marker: two parallel chains of 500 + 500 draws.
# Arguments: the visits, the subjects, the two formulas, the time column, and a file for the draws.

suppressPackageStartupMessages({
  library(rstanarm)
  library(survival)
})
given <- commandArgs(trailingOnly = TRUE)
visits <- read.csv(given[1])
subjects <- read.csv(given[2])
fit <- stan_jm(
  formulaLong = as.formula(given[3]), dataLong = visits,
  formulaEvent = as.formula(given[4]), dataEvent = subjects,
  time_var = given[5], basehaz = "weibull",
  chains = 2, cores = 2, iter = 1000, refresh = 0, seed = 1
)
draws <- as.array(fit)
population <- draws[, , !startsWith(dimnames(draws)[[3]], "b[")]
write.csv(apply(population, 3, c), given[6], row.names = FALSE)

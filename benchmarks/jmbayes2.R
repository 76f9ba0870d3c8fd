# JMbayes2 on a PBC workload, with its defaults and four chains on two cores.
# Arguments: the visits, the subjects, the workload's name, and a file for the draws.

suppressPackageStartupMessages(library(JMbayes2))
given <- commandArgs(trailingOnly = TRUE)
visits <- read.csv(given[1])
subjects <- read.csv(given[2])
subjects$dead <- as.numeric(subjects$status == "dead")
cox <- coxph(Surv(years, dead) ~ treated + age, subjects)

normal <- function(fixed, random = ~ year | id) {
  do.call(lme, list(fixed, quote(visits), random,
    na.action = quote(na.omit), control = lmeControl(opt = "optim")
  ))
}
binary <- function(fixed) {
  do.call(mixed_model, list(
    fixed = fixed, random = ~ year | id, data = quote(visits), family = quote(binomial())
  ))
}
joint <- function(mixed, ...) jm(cox, mixed, "year", n_chains = 4, cores = 2, ...)

fit <- switch(given[3],
  pbc_plain = joint(normal(log(bilirubin) ~ year)),
  pbc_spline = joint(
    normal(log(bilirubin) ~ ns(year, 3), ~ ns(year, 3) | id),
    functional_forms = ~ value(log(bilirubin)) + slope(log(bilirubin))
  ),
  pbc_five = joint(list(
    normal(log(bilirubin) ~ ns(year, 3)),
    normal(albumin ~ ns(year, 3)),
    normal(log(prothrombin) ~ ns(year, 3)),
    binary(hepatomegaly ~ ns(year, 3)),
    binary(spiders ~ ns(year, 3))
  ))
)
# The baseline's coefficients are left out, which can only flatter the peer.
parts <- fit$mcmc[grep("^(betas[0-9]+|sigmas|D|gammas|alphas)$", names(fit$mcmc))]
draws <- do.call(cbind, lapply(parts, function(chains) do.call(rbind, chains)))
write.csv(draws[, apply(draws, 2, sd) > 0], given[4], row.names = FALSE)

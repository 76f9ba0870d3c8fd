"""Sample a cohort's parameters from their marginal posterior, without their random effects.

The larger the study, the nearer its marginal log-likelihood is to a quadratic. So some tens of
passes over the data can find it, where a chain in (θ, z) takes thousands. From the top down:

| Module | Its job |
|---|---|
| `run` | All the steps in turn. If an error is too large it refuses, and HMC takes over. |
| `modes` | The posterior's highest mode, from several starts |
| `fitting` | The loop that fits a stand-in, draws from it and measures its errors |
| `stand_in` | The polynomial that stands in for the log-likelihood, and its error |
| `chains` | Draws from the exact prior times the stand-in |
| `by_subject`, `sandwich` | With weights or clusters: subjects' scores, and their covariance |
| `robust`, `exact` | Their fit, and their draws where no stand-in will do |
| `effects` | Each subject's random effects |
| `posterior`, `search` | The log posterior, and climbing it |
| `likelihood` | The log-likelihood, and the error of its rules over the random effects |
| `arrangement`, `tiers`, `sheets` | The subjects as compiled code reads them |
| `coordinates` | Those in which the log-likelihood is nearly quadratic |
"""

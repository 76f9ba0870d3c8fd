"""New studies, and replicates of the fitted one."""

"""MLflow: versions, aliases and verdicts."""

"""The loop around the step: batches in, compiled stretches, evaluation. It touches no run's files."""

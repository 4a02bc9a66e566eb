"""The loop around the step: batches in, compiled stretches, evaluation. It writes no files."""

"""Files that appear whole or not at all: directories, locks, checkpoints and signals."""

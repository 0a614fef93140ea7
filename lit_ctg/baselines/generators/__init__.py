"""The trained baselines' networks and steering. Their training is in the files of the same names above."""

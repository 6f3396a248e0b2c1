"""`make bench`: accuracy, speed and memory beside other counters, in one run."""

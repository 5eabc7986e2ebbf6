"""The benchmark: its workloads, its timing method, and the comparison with cuDNN."""

import torch

# These need CUDA, real or simulated. Without it, test_simulated.py runs them in a process that has the simulated one.
collect_ignore = [] if torch.cuda.is_available() else ["contract"]

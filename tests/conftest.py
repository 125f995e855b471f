import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

# The models are tiny, and a second thread only waits.
torch.set_num_threads(1)

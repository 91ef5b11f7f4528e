"""What runs on the device: environments, policies, the compiled unroll and the worker loop. No Ray."""

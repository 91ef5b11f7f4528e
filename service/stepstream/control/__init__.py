"""The control plane: who is alive, which weights are current, and checkpoints. No steps pass here."""

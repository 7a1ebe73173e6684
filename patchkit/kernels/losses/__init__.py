"""The loss library, for training loops of your own. Patched trainers keep their own loss code instead."""

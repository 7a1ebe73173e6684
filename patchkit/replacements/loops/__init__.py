"""Registry entries for training loops of your own. No built-in rule uses them: patched trainers keep TRL's loss."""

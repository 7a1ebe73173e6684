"""The parts of bench_steps.py."""

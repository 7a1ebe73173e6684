"""Routed experts: each token goes through the few MLPs that a router chose for it. Nothing waits for the device."""

"""Token mixers that carry a state from each token to the next: the gated delta rule, and short convolutions."""

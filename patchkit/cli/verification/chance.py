"""Whether a few paired measurements show that two sides differ."""

import math
import statistics
from collections.abc import Sequence

FEWEST_PAIRS = 3
# The sides run one after the other, and pairing cannot see what moves a whole run, such as a clock's speed.
DRIFT = 1.1
_ENOUGH = math.log(2)  # past the margin
# Student's t at 99%, two-sided, by degrees of freedom.
_T = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 9: 3.250, 12: 3.055, 20: 2.845, 60: 2.660}


def side_of(pairs: Sequence[tuple[float, float]], drift: float = DRIFT) -> int:
    """1 if the first of each pair is the larger by more than the factor `drift`, -1 if the second is, else 0.

    It is a t-interval of the log-ratios. They are clipped alike on both sides, which keeps equal sides' mean at 0:
    otherwise gains of 3, 4 and 20 times, as batches with few gradients give, would scatter too much to count.
    """
    if len(pairs) < FEWEST_PAIRS:
        return 0
    limit = (margin := math.log(drift)) + _ENOUGH
    logs = [max(-limit, min(math.log(first / second), limit)) for first, second in pairs]
    mean, t = statistics.fmean(logs), _T[max(count for count in _T if count < len(logs))]
    return int(math.copysign(abs(mean) - t * statistics.stdev(logs) / math.sqrt(len(logs)) > margin, mean))

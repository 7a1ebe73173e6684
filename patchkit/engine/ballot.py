"""Where the modules that a rank calls decide its collective calls, as under ZeRO-3, the ranks agree on a path."""

import torch

from patchkit.engine.reasons import Reason, Why


class Ballot:
    """For a run of scoring calls that every rank makes.

    A rank votes once in each, whether it can take the call or not. A rank that declines may go on to ask again, by
    another route than the others. So after the first refusal, which all ranks learn of, there is no more voting.
    """

    def __init__(self) -> None:
        self.refusal: Reason | None = None

    def refuse(self, device: torch.device, reason: Reason) -> None:
        self._vote(device, reason, 0)

    def propose(self, device: torch.device, form: int) -> bool | Reason:
        """Whether all ranks have proposed the same `form`, or why all must run as stock."""
        return self._vote(device, None, form)

    def _vote(self, device: torch.device, refusal: Reason | None, form: int) -> bool | Reason:
        if self.refusal or torch.distributed.get_world_size() == 1:
            return self.refusal or refusal or True
        votes = torch.tensor([refusal is not None, form, -form], dtype=torch.int32, device=device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
        is_refused, highest, lowest = votes.tolist()
        if is_refused:
            self.refusal = refusal or Why.OTHER_RANK()
        return self.refusal or highest == -lowest

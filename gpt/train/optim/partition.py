"""Where ZeRO puts a group of parameters.

ZeRO hands an optimizer flat slices that ignore where one matrix ends and the next begins. Muon and
GaLore need whole matrices, and so does a checkpoint that any world size can load. All three go
through this one description of the slices.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt.train.ranks.world import World


def _padded(flat: Tensor, length: int) -> Tensor:
    return flat if len(flat) == length else F.pad(flat, (0, length - len(flat)))


@dataclass(frozen=True)
class Partition:
    """`pieces` are what the optimizer is given on one rank:

    - stage 0: every parameter, whole;
    - stages 1 and 2: one slice of all parameters laid end to end;
    - stage 3: a slice of each parameter, laid end to end.
    """

    shapes: list[torch.Size]
    stage: int
    world: World

    @cached_property
    def _sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes]

    @cached_property
    def _slices(self) -> list[tuple[int, int]]:
        """The length of each stretch that is cut up, and of one rank's slice of it."""
        if self.stage == 3 and self.world.size > 1:
            return [(size, -(-size // self.world.size)) for size in self._sizes]
        total = sum(self._sizes)
        multiple = 1 if self.stage == 3 else 2  # stages 1 and 2 keep slices even
        return [(total, multiple * -(-total // (multiple * self.world.size)))]

    def join(self, pieces: list[Tensor]) -> Tensor:
        """All parameters' values, end to end. Every rank must call this."""
        if self.stage == 0:
            return torch.cat([piece.flatten() for piece in pieces])
        stretches = self.world.stack(pieces[0]).split([part for _, part in self._slices], dim=1)
        whole = [s.flatten()[:size] for s, (size, _) in zip(stretches, self._slices, strict=True)]
        return whole[0] if len(whole) == 1 else torch.cat(whole)

    def cut(self, joined: Tensor) -> list[Tensor]:
        """This rank's pieces: the reverse of `join`."""
        if self.stage == 0:
            return self._unflatten(joined)
        stretches, rank = joined.split([size for size, _ in self._slices]), self.world.rank
        mine = [
            _padded(stretch[rank * part : (rank + 1) * part], part)
            for stretch, (_, part) in zip(stretches, self._slices, strict=True)
        ]
        return [mine[0] if len(mine) == 1 else torch.cat(mine)]

    def whole(self, pieces: list[Tensor]) -> list[Tensor]:
        """Each parameter's values in its own shape. Every rank must call this."""
        return pieces if self.stage == 0 else self._unflatten(self.join(pieces))

    def _unflatten(self, joined: Tensor) -> list[Tensor]:
        parts = joined.split(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    # The rest is for groups of matrices of one shape, which are shared out whole among the ranks.

    @cached_property
    def share_size(self) -> int:
        return -(-len(self.shapes) // self.world.size)

    @cached_property
    def _slice_is_share(self) -> bool:
        """The usual case, in which nothing has to be sent."""
        one_slice = self.stage > 0 and len(self._slices) == 1
        return one_slice and self._slices[0][1] == self.share_size * self._sizes[0]

    def share_of(self, stacked: Tensor) -> Tensor:
        """This rank's entries of a tensor with one for each matrix, filled up with zeros."""
        share = stacked[self.world.rank * self.share_size :][: self.share_size]
        missing = self.share_size - len(share)
        return torch.cat([share, share.new_zeros(missing, *share.shape[1:])]) if missing else share

    def join_shares(self, share: Tensor) -> Tensor:
        """The reverse of `share_of`. Every rank must call this."""
        return self.world.stack(share).flatten(0, 1)[: len(self.shapes)]

    def to_matrices(self, pieces: list[Tensor]) -> Tensor:
        """This rank's share, as (matrices, rows, columns) on its device."""
        if self._slice_is_share:
            return pieces[0].to(self.world.device).view(-1, *self.shapes[0])
        return self.share_of(self.join(pieces).view(-1, *self.shapes[0]))

    def to_pieces(self, matrices: Tensor) -> list[Tensor]:
        if self._slice_is_share:
            return [matrices.flatten()]
        return self.cut(self.join_shares(matrices).flatten())

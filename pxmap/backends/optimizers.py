"""What pxmap needs from a framework's optimizers."""

from typing import Any, Literal, Protocol, TypeAlias

from pxmap.backends.types import Array

Slots: TypeAlias = dict[str, Any]  # an optimizer's state for one parameter
#: Each group's parameter positions, and the options that it overrides.
Groups: TypeAlias = list[tuple[list[int], dict[str, Any]]]
#: By position, for the parameters that have sat out a step because no loss used them: how many
#: steps each has taken, or None if it sits out this one.
Ages: TypeAlias = dict[int, int | None]
#: What an optimizer may read to update one element.
Reach: TypeAlias = Literal["element", "array", "tree"]

#: An optimizer may keep smaller arrays end to end in one allocation, and update them as one.
FUSED_BELOW_BYTES = 128 * 1024


class Stepper(Protocol):
    """An optimizer class, for one list of parameters. It keeps no arrays between calls."""

    def init(self, params: list[Array]) -> list[Slots]: ...

    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
        ages: Ages,
    ) -> tuple[list[Array], list[Slots], dict[str, Any]]:
        """New parameters and slots, and any state that belongs to no one parameter.

        A slot comes back as the same dict only if it holds the same arrays.
        """


class Distributed(Protocol):
    """A framework's part in `px.distributed`."""

    #: The base class of its optimizers.
    Optimizer: type

    def attach(self, optimizer: Any, grad_sync: Any) -> None:
        """Make the optimizer average its gradients before each update."""

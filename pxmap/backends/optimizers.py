"""What pxmap needs from a framework's optimizers."""

from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pxmap.backends.types import Array

Arrays: TypeAlias = list[Array]
Options: TypeAlias = dict[str, Any]
Slots: TypeAlias = dict[str, Any]  # an optimizer's state for one parameter
#: New parameters, slots and `Update.extra`.
Step: TypeAlias = tuple[list[Array], list[Slots], Options]
#: Each group's parameter positions, and the options that it overrides.
Groups: TypeAlias = list[tuple[list[int], Options]]
#: By position, for the parameters that have sat out a step because no loss used them: how many
#: steps each has taken, or None if it sits out this one.
Ages: TypeAlias = dict[int, int | None]
#: What an optimizer may read to update one element.
Reach: TypeAlias = Literal["element", "array", "tree"]

#: An optimizer may keep smaller arrays end to end in one allocation, and update them as one.
FUSED_BELOW_BYTES = 128 * 1024


class Update(NamedTuple):
    """What a step needs to know besides its arrays."""

    #: How many steps came before: an int, or on a lazy backend the array that counts them.
    done: Any
    donate: bool
    #: The state that belongs to no one parameter.
    extra: Options
    ages: Ages

    def of(self, positions: list[int]) -> "Update":
        """The same, for the parameters at these positions."""
        return self._replace(
            ages={n: self.ages[i] for n, i in enumerate(positions) if i in self.ages}
        )


class Stepper(Protocol):
    """An optimizer class, for one list of parameters. It keeps no arrays between calls."""

    def init(self, params: Arrays) -> list[Slots]: ...

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        """A list or a slot comes back as the same object only if it holds the same arrays."""

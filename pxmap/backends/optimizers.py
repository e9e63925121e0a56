"""What pxmap needs from a framework's optimizers."""

from collections.abc import Callable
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

#: The option of a group that multiplies the learning rate.
SCALE = "lr_scale"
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
    #: Options for this step alone. Those of a group come before them.
    overrides: Options
    #: Instead of taking a step, give the parameters as the optimizer's `eval()` leaves them.
    evaluating: bool = False

    def of(self, positions: list[int]) -> "Update":
        """The same, for the parameters at these positions."""
        return self._replace(
            ages={n: self.ages[i] for n, i in enumerate(positions) if i in self.ages}
        )


class Schedule(NamedTuple):
    """An option that is a function of the step. Any other function is a value like the rest."""

    at: Callable[[Any], Any]


class GroupOptions:
    """The options of one group of parameters, at any step. `rate` names the learning rate."""

    def __init__(self, options: Options, changes: Options, rate: str) -> None:
        self.rate, self.scale = rate, changes.get(SCALE, 1)
        self.own = changes.keys() - {SCALE}
        self.given = {key: x for key, x in (options | changes).items() if key != SCALE}
        self.schedules = {key: x for key, x in self.given.items() if type(x) is Schedule}

    def varying(self, step: Any, overrides: Options) -> Options:
        """Those that are not the same at every step."""
        found = {key: x.at(step) for key, x in self.schedules.items()}
        found |= {key: x for key, x in overrides.items() if key not in self.own}
        if self.scale != 1:
            found[self.rate] = (self.given | found)[self.rate] * self.scale
        return found


class Stepper(Protocol):
    """An optimizer class, for one list of parameters. It keeps no arrays between calls."""

    def init(self, params: Arrays) -> list[Slots]: ...

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        """A list or a slot comes back as the same object only if it holds the same arrays."""

"""One call of a pipeline: the stages agree, run the schedule, and share the result.

Under `px.value_and_grad` the backward passes run here too, in the schedule's order. The loss is
a scalar, so whatever is then made of it only multiplies their gradients by a number. That is done
when the enclosing backward pass arrives.
"""

import contextlib
import itertools
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes, stages
from pxmap.backends.stages import Gradients
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.plan import Flat
from pxmap.collectives.sameness import Claim, check_same
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.sharded.parts import Parts
from pxmap.transforms.base import Function
from pxmap.transforms.pipeline import batches, schedules
from pxmap.transforms.pipeline.interpreter import Operand, Stage, Task, floats
from pxmap.transforms.pipeline.layers import Layers
from pxmap.transforms.pipeline.mailbox import Mailbox
from pxmap.transforms.pipeline.packing import find_home
from pxmap.transforms.pipeline.placement import Placement
from pxmap.transforms.randomness import Streams
from pxmap.transforms.window import Window
from pxmap.tree import Tree

SAME_PARAMS = (
    "Every stage must start from the same parameters: build them from one seed, or copy rank 0's "
    "with px.broadcast."
)
_SAME_BATCH = (
    "Every stage must pass the same batch, or copy the first's with px.broadcast. With px.local, "
    "choose the rows by the position along the data axis, not by the rank."
)


def differentiated(tape: Tape, flat: Flat) -> list[int]:
    """The numbers of the arrays that may need a gradient."""
    found = floats(flat, tape.framework)
    flags = stages.of(tape.framework).varying([flat.arrays[k] for k in found], tape.constants)
    return list(itertools.compress(found, flags))


def _joined(operand: Operand, found: dict[range, Gradients]) -> list[Array]:
    return [
        batches.join_gradients(operand.flat.arrays[k], {rows: xs[n] for rows, xs in found.items()})
        for n, k in enumerate(operand.wanted if found else ())
    ]


class Call:
    def __init__(
        self, layers: Layers, loss: Function | None, placement: Placement, parts: Parts, batch: Tree
    ) -> None:
        self.layers, self.loss, self.placement, self.parts = layers, loss, placement, parts
        self.group, self.outer, self.where = placement.group, scope.current(), layers.where
        x, target = batches.unpair(self.where, batch, loss)
        self.flats, self.rows = [parts.flat, x, target], batches.count_rows(self.where, x, target)
        x.evaluate()  # raises under mx.compile, as it would with more stages
        self.home = find_home(self.flats)
        self.framework: Any = self.home.backend if self.home.backend.name != "numpy" else None

    def run(self, name: str, microbatches: int, thorough: bool) -> Tree:
        group, outer = self.group, self.outer
        wanted = self._agree(name, microbatches, thorough)
        # Ranks along a data axis run equally many, in case a layer gathers a sharded array.
        count = min(microbatches, max(self.rows, *outer.counts, 1))
        window = Window(self.where, outer)
        window.partial = window.spent = True
        training = any(wanted)
        params, x, target = map(self._isolated if training else Operand, self.flats, wanted)
        cuts, inner = batches.microbatches(self.rows, count), outer._replace(microbatch=window)
        task = Task(
            self.layers, self.loss, self.placement, params, x, target, cuts, inner, training
        )
        schedule = schedules.build(name, group.size, len(self.placement.runs), count, training)

        sources: list[Any] = backends.loaded() if group.size > 1 else []
        if group.size > 1 and not self.framework:
            sources.append(self.home.backend)
        with Mailbox(group, self.home) as mail:
            with Streams(sources, f"{group.name} {group.index}") as streams, self._mode(training):
                stage = Stage(task, mail)
                stage.run(schedule[group.index])
            grads = stage.gradients() if training else {}
            if training:
                self.placement.repay(mail, grads)
            ends = mail.finish(*self._last_words(stage, streams))
        streams.advance({name for _, (drawn, *_) in ends for name in drawn})

        (result, _, target_grads), (_, weights, correction) = ends[-1]
        leaves, treedef = tree.flatten(result)
        if training:
            found = self._gradients(wanted, grads, [*ends[0][0][1], *target_grads])
            leaves[0] = self._attach(leaves[0], *found, correction)
        self._guard(leaves, 1 if training else 0)
        if outer.data_axes or outer.tape or (outer.microbatch and outer.microbatch.open):
            leaves = list(map(batches.marked, leaves, weights))  # what encloses it needs them
        return treedef.unflatten(leaves)

    def _agree(self, name: str, microbatches: int, thorough: bool) -> list[list[int]]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        tape, wanted = self.outer.tape, [list[int]() for _ in self.flats]
        if self.loss and tape and tape.framework is self.framework and self.framework.recording():
            wanted = [differentiated(tape, flat) for flat in self.flats]
            wanted[0] = [k for k in wanted[0] if k in self.placement.users]
        if self.group.size == 1:
            return wanted
        claims = [
            self.parts.claim("params", self.group, SAME_PARAMS),
            Claim("x", self.flats[1], _SAME_BATCH),
            Claim("target", self.flats[2], _SAME_BATCH),
        ]
        options = {
            "schedule": name,
            "microbatches": str(microbatches),
            "split": str([len(run) for run in self.placement.runs]),
            "loss": "given" if self.loss else "None",
        }
        shared = check_same(
            self.group, self.where, claims, thorough, wanted, options, lambda: options
        )
        return [sorted(set().union(*each)) for each in zip(*shared, strict=True)]

    def _isolated(self, flat: Flat, wanted: list[int]) -> Operand:
        arrays = stages.of(self.framework).isolated(flat.arrays, self.outer.tape.constants)
        return Operand(flat if arrays is flat.arrays else flat.replace(arrays), wanted)

    def _mode(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        if training or not self.framework:
            return contextlib.nullcontext()
        return stages.of(self.framework).unrecorded()

    def _last_words(self, stage: Stage, streams: Streams) -> tuple[Tree, Any]:
        """The result and the batch's gradients, as far as this stage has them."""
        result, weights = batches.join(self.where, stage.results) if stage.results else (None, [])
        grads = _joined(stage.task.x, stage.x_grads), _joined(stage.task.target, stage.target_grads)
        correction = stage.guess / stage.weight if stage.weight else 1
        return (result, *grads), (streams.drawn, weights, correction)

    def _gradients(
        self, wanted: list[list[int]], grads: dict[int, Array], batch_grads: list[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """The differentiated arrays that this stage holds, and their gradients."""
        placement, arrays = self.placement, self.flats[0].arrays
        held = sorted(set(placement.held).intersection(wanted[0]))
        whole = {k: arrays[k] for k in held if k not in placement.owners}
        if whole and self.group.size > 1:
            placement.add_up(self.framework, whole, grads)
        inputs = [arrays[k] for k in held]
        inputs += [self.flats[n].arrays[k] for n in (1, 2) for k in wanted[n]]
        return inputs, [*(grads.pop(k, None) for k in held), *batch_grads]

    def _attach(
        self, loss: Any, inputs: list[Array], grads: list[Array | None], correction: float
    ) -> Array:
        """The loss, with `grads` as its gradient."""
        framework: Framework = self.framework
        tape = self.outer.tape
        if not backends.is_array(loss) or not inputs:
            return loss

        def pull(cotangents: list[Array]) -> list[Array]:
            if not tape.backward or not grads:
                self._refuse_native()
            factor, pulled = backends.number(cotangents[0]) * correction, []
            for x in reversed(inputs):
                grad = grads.pop()  # one at a time, so that the gradient is never held twice
                if grad is None or not factor:  # a loss of weight 0 is cut, even if it is NaN
                    grad = framework.zeros(x.shape, x)
                elif factor != 1:
                    grad = grad * factor
                pulled.append(framework.cast(grad, framework.dtype(x)))
            return pulled[::-1]

        return framework.custom(lambda _: [loss], pull, inputs, False)[0]

    def _guard(self, leaves: list[Any], start: int) -> None:
        """Make it an error to differentiate the leaves from `start` on, which would give zeros."""
        framework = self.framework
        if not framework or not framework.recording():
            return
        chosen = [
            i
            for i in range(start, len(leaves))
            if backends.framework_of(leaves[i]) is framework
            and dtypes.is_inexact(backends.of(leaves[i]).dtype(leaves[i]))
        ]
        if not chosen:
            return
        inputs = [flat.arrays[k] for flat in self.flats for k in floats(flat, framework)]
        inputs = [x for x in inputs if framework.tracked(x) is not False]
        if inputs:
            values = [leaves[i] for i in chosen]
            guarded = framework.custom(lambda _: values, self._refuse_output, inputs, False)
            framework.evaluate(guarded)
            for i, x in zip(chosen, guarded, strict=True):
                leaves[i] = x

    def _refuse_native(self) -> NoReturn:
        raise UsageError(
            f"native autodiff cannot see through {self.where}. Give it a loss=, and use "
            "px.value_and_grad."
        )

    def _refuse_output(self, _: list[Array]) -> NoReturn:
        if not self.outer.tape:
            self._refuse_native()
        raise UsageError(
            f"{self.where}: only the value of its loss= has a gradient, because each backward "
            "pass starts as soon as its microbatch is through. Move into loss= what is computed "
            "from the output or the aux, or detach them."
        )

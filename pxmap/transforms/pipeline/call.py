"""One call of a pipeline: the stages agree, run the schedule, and share the result.

Under `px.value_and_grad` the backward passes run here too, in the schedule's order. The loss is
a scalar, so whatever is then made of it only multiplies their gradients by a number. That is done
when the enclosing backward pass arrives.
"""

import contextlib
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes, stages
from pxmap.collectives.plan import Flat
from pxmap.collectives.sameness import Claim, check_same
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.sharded.parts import Parts
from pxmap.transforms.pipeline import batches, schedules
from pxmap.transforms.pipeline.interpreter import Stage, Task
from pxmap.transforms.pipeline.mailbox import Mailbox
from pxmap.transforms.pipeline.operands import Operand, differentiated, floats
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


class Call:
    def __init__(self, placement: Placement, parts: Parts, batch: Tree) -> None:
        self.placement, self.parts, self.outer = placement, parts, scope.current()
        self.layers, self.group = placement.layers, placement.group
        x, target, self.rows = batches.unpair(self.layers, batch)
        x.evaluate()  # raises under mx.compile, as it would with more stages
        self.flats = [parts.flat, x, target]
        self.home = find_home(self.flats)
        self.framework: Any = self.home.backend if self.home.backend.name != "numpy" else None

    def run(self, name: str, microbatches: int, thorough: bool) -> Tree:
        group, outer = self.group, self.outer
        wanted = self._agree(name, microbatches, thorough)
        task = self._task(wanted, microbatches)
        runs, count, training = len(self.placement.runs), len(task.microbatches), task.training
        schedule = schedules.build(name, group.size, runs, count, training)

        with Mailbox(group, self.home) as mail:
            with self._streams() as streams, self._mode(training):
                stage = Stage(task, mail)
                stage.run(schedule[group.index])
            grads = stage.gradients() if training else {}
            if training:
                self.placement.repay(mail, grads)
            result, weights = (
                batches.join(self.layers, stage.results) if stage.results else (None, [])
            )
            correction = stage.guess / stage.weight if stage.weight else 1
            trees, notes = mail.finish(
                (result, stage.batch_gradients()), (streams.drawn, weights, correction)
            )
        streams.advance({name for drawn, _, _ in notes for name in drawn})

        (result, _), (_, weights, correction) = trees[-1], notes[-1]  # the last stage's
        leaves, treedef = tree.flatten(result)
        if training:
            batch_grads = [x for _, each in trees for x in each]
            inputs, all_grads = self._gradients(wanted, grads, batch_grads)
            leaves[0] = self._attach(leaves[0], inputs, all_grads, correction)
        self._guard(leaves, 1 if training else 0)
        if outer.data_axes or outer.tape or (outer.microbatch and outer.microbatch.open):
            leaves = list(map(batches.marked, leaves, weights))  # what encloses it needs them
        return treedef.unflatten(leaves)

    def _agree(self, name: str, microbatches: int, thorough: bool) -> list[list[int]]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        tape, loss = self.outer.tape, self.layers.loss
        wanted = [list[int]() for _ in self.flats]
        if loss and tape and tape.framework is self.framework and self.framework.recording():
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
            "loss": "given" if loss else "None",
        }
        shared = check_same(
            self.group, self.layers.where, claims, thorough, wanted, options, lambda: options
        )
        return [sorted(set().union(*each)) for each in zip(*shared, strict=True)]

    def _task(self, wanted: list[list[int]], microbatches: int) -> Task:
        outer, training = self.outer, any(wanted)
        params, x, target = map(self._isolated if training else Operand, self.flats, wanted)
        # Ranks along a data axis run equally many, in case a layer gathers a sharded array.
        cuts = batches.microbatches(self.rows, min(microbatches, max(self.rows, *outer.counts, 1)))
        window = Window(self.layers.where, outer)
        window.partial = window.spent = True
        inner = outer._replace(microbatch=window)
        return Task(self.placement, params, x, target, cuts, inner, training)

    def _isolated(self, flat: Flat, wanted: list[int]) -> Operand:
        arrays = stages.of(self.framework).isolated(flat.arrays, self.outer.tape.constants)
        return Operand(flat if arrays is flat.arrays else flat.replace(arrays), wanted)

    def _streams(self) -> Streams:
        sources: list[Any] = []
        if self.group.size > 1:
            sources = (
                backends.loaded() if self.framework else [*backends.loaded(), self.home.backend]
            )
        return Streams(sources, f"{self.group.name} {self.group.index}")

    def _mode(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        if training or not self.framework:
            return contextlib.nullcontext()
        return stages.of(self.framework).unrecorded()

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
                same = grad.dtype == x.dtype
                pulled.append(grad if same else framework.cast(grad, framework.dtype(x)))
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
        inputs = [x for flat in self.flats for x in floats(flat, framework).variables]
        inputs = [x for x in inputs if framework.tracked(x) is not False]
        if inputs:
            values = [leaves[i] for i in chosen]
            guarded = framework.custom(lambda _: values, self._refuse_output, inputs, False)
            framework.evaluate(guarded)
            for i, x in zip(chosen, guarded, strict=True):
                leaves[i] = x

    def _refuse_native(self) -> NoReturn:
        raise UsageError(
            f"native autodiff cannot see through {self.layers.where}. Give it a loss=, and use "
            "px.value_and_grad."
        )

    def _refuse_output(self, _: list[Array]) -> NoReturn:
        if not self.outer.tape:
            self._refuse_native()
        self.layers.refuse(
            "only the value of its loss= has a gradient, because each backward pass starts as soon "
            "as its microbatch is through. Move into loss= what is computed from the output or the "
            "aux, or detach them."
        )

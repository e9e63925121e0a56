"""Drawing conclusions from an `Experiment`: how to weigh a loss, and whether it can be split."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

from pxmap.transforms.experiment import Experiment
from pxmap.transforms.weighing import FROM_DATA, Kinds, Rule, Weighing

_LOSS = (
    "So the parts of the batch would not give the whole batch's gradient. For a mean over tokens "
    "or other items return px.Mean(loss, count), and for a total px.Sum(loss); add any other term "
    "outside the mark. If rows interact in runs of n, such as pairs, pass group_size=n to the "
    "transform. If they interact across the batch, as in a contrastive or balance loss or a batch "
    "norm outside px.functional, share them with px.all_gather or px.pmean. If each part is meant "
    "to see only its own rows, pass check=False to px.value_and_grad."
)
_AUX = (
    "An unmarked scalar in aux is averaged. Return a total or a count as px.Sum, another kind of "
    "mean as px.Mean(value, count), and per-row values for anything else, such as a maximum."
)


def _keys(experiment: Experiment, kind: str) -> list[Any]:
    runs = [experiment.whole, *(experiment.cut.right if experiment.cut else ())]
    keys = {key for run in runs if run for key in run.values if key[0] == kind}  # type: ignore[index]
    return sorted(keys, key=repr)


def _close(a: float, b: float, tolerance: float = 1e-5) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


def _per_row(experiment: Experiment, key: Hashable) -> list[float]:
    pairs = zip(experiment.value(key), experiment.value("rows"), strict=True)
    return [x / (rows or 1) for x, rows in pairs]


def _steady(values: list[float], tolerance: float = 1e-5) -> bool:
    return all(_close(x, values[0], tolerance) for x in values)


def _counts_items(experiment: Experiment, kinds: Kinds, i: int) -> bool:
    whole, *parts = counts = experiment.value(("count", kinds, i))
    if kinds[i] == "factor" and not whole:  # a term that is switched off
        return False
    if "drew" in experiment.facts:  # as when the loss masks tokens at random
        return not whole or not _steady(counts)
    # A part whose term is 0 may have had no item, and a count that was clamped to 1.
    terms = experiment.value(("by rows", kinds, i))[1:]
    unclamped = sum(itertools.compress(parts, terms)) if not _steady(counts) else math.nan
    return any(_close(whole, x, 1e-2) for x in (sum(parts), unclamped))  # bfloat16 rounds counts


def learn_rule(experiment: Experiment, weighing: Weighing, on_device: bool) -> bool:
    """Find out which of the loss's averages count items. Returns whether the weights change."""
    assert experiment.cut is not None
    runs = [*experiment.cut.left, *experiment.cut.right]
    all_kinds = set().union(*(run.found("form") for run in runs))
    if not all_kinds:  # the user has marked the loss, or the framework does not show its graph
        plain = [key for key in _keys(experiment, "loss") if ("plain", key[1]) in experiment.facts]
        values = [_per_row(experiment, key) for key in plain]
        # A term that is 0 may only be switched off for now.
        weighing.constant = bool(values) and all(x[0] and _steady(x, 1e-7) for x in values)
        return False
    if len(all_kinds) > 1 and "no average" not in experiment.facts:
        all_kinds.discard(())
    if len(all_kinds) > 1:
        weighing.by_rows = True
        return True
    [kinds] = all_kinds
    old = weighing.rule(kinds)
    counts = [i for i in range(len(kinds)) if _counts_items(experiment, kinds, i)]
    even = all(_steady(_per_row(experiment, ("count", kinds, i)), 1e-9) for i in counts)
    weighing.uneven |= not even
    rest = _per_row(experiment, ("form", kinds))
    scale = max(map(abs, rest))
    for i in counts:
        terms = _per_row(experiment, ("by rows", kinds, i))
        rest, scale = (
            [x - y for x, y in zip(rest, terms, strict=True)],
            max(scale, *map(abs, terms)),
        )
    rounding = 1e-2 if "rounded" in experiment.facts else 1e-6
    holds_rows = max(rest) - min(rest) > rounding * scale
    unread = on_device and any(kinds[i] in FROM_DATA for i in counts)
    if len(counts) == 1 and not holds_rows:
        rule = Rule(counts[0])
    elif not weighing.uneven and not unread:
        rule = Rule(even=tuple(counts))
    else:
        rule = Rule(apart=tuple(counts))
    weighing.rules[kinds], weighing.eager = rule, (kinds, rule, not weighing.uneven)
    unit = weighing.unit
    if rule.by is not None and (kinds[rule.by] in FROM_DATA or not even):
        weighing.unit = kinds[rule.by]
    # Counts that follow the rows give the same weights under any rule.
    same = rule == old or (even and not old.apart and old.by in (None, *counts))
    if same and (unit == weighing.unit or weighing.unit != "number"):
        weighing.pinned = {kinds: old}
        return False
    return True


def is_total(experiment: Experiment) -> bool:
    """Whether the loss of A and B together is the sum of their losses."""
    if experiment.cut is None or _keys(experiment, "weight"):
        return False
    whole, *parts = _per_row(experiment, ("loss", 0))
    return bool(whole) and _close(whole, sum(parts), 1e-3) and not _steady([whole, *parts], 1e-2)


def loss_fault(experiment: Experiment, weighing: Weighing) -> str | None:
    """Why the loss cannot be put together from parts of the batch, if it cannot."""
    subjects = dict.fromkeys(_keys(experiment, "loss"), "the loss")
    if not experiment.real:
        subjects |= dict.fromkeys(_keys(experiment, "weight"), "the count that weighs the loss")
    for _, kinds, i in _keys(experiment, "by rows") if experiment.cut else ():
        counts = _counts_items(experiment, kinds, i)
        if len(kinds) > 1 and (counts or ("in product", kinds, i) not in experiment.facts):
            subjects["by count" if counts else "by rows", kinds, i] = "a term of the loss"
    for key, subject in subjects.items():
        if fault := experiment.value_fault(key):
            return f"{subject} {fault}. {_LOSS}"
    if fault := experiment.gradient_fault():
        return f"{fault}. {_LOSS}"
    if not experiment.is_linear():
        weighing.exact_seeds = True
        if name := experiment.constant_part():
            return (
                f"the backward pass adds to the gradient of {name} whatever the loss's share is, "
                "so every part of the batch would add that again. Add such a penalty to the loss."
            )
    return None


def aux_fault(experiment: Experiment, weighing: Weighing) -> str | None:
    """Learn how the unmarked scalars of aux add up, or say why one does not."""
    weighing.aux_undecided = {}
    for _, name in _keys(experiment, "aux by rows"):
        rows, count = ("aux by rows", name), ("aux by count", name)
        fits = [key for key in (count, rows) if experiment.is_exact(key)]
        fits = fits or [key for key in (count, rows) if not experiment.value_fault(key)]
        if not fits:
            return f"{_aux_name(name)} {experiment.value_fault(rows)}. {_AUX}"
        counted = bool(_keys(experiment, "weight"))
        constant = bool(experiment.cut) and _steady(_per_row(experiment, rows), 1e-7)
        if not constant and (len(fits) == 1 or not counted):
            weighing.aux_decided.add(name)
        elif name in weighing.aux_decided:
            continue
        else:
            weighing.aux_undecided[name] = constant
        weighing.aux_by_count.discard(name)
        if fits[0] == count and counted:  # beside a token mean, most figures are over tokens too
            weighing.aux_by_count.add(name)
    for key in _keys(experiment, "integer") if experiment.cut else ():
        whole, *parts = experiment.value(key)
        if _steady([whole, *parts]) and (whole or ("Python's", key[1]) in experiment.facts):
            continue
        if ("Python's", key[1]) in experiment.facts:
            return f"{_aux_name(key[1])} is an int that depends on the rows. {_AUX}"
        if not experiment.value_fault(key):
            weighing.aux_totals.add(key[1])
    return None


def _aux_name(name: str) -> str:
    return "aux" + name.removeprefix("[1]")

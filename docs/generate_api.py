"""Write api.md from the docstrings: `python docs/generate_api.py`."""

import inspect
import operator
import re
from pathlib import Path

import pxmap as px
from pxmap.collectives.calls import Handle
from pxmap.data.loader import Batches
from pxmap.pipeline.partition import Cost, Partition
from pxmap.pipeline.transform import Pipeline
from pxmap.profiling.explain import Bucket, Explanation, Placed, Traffic
from pxmap.profiling.tracing import Trace
from pxmap.train.optimizer import Optimizer

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python docs/generate_api.py`. -->

What is on this page is public, and later releases keep it or give the upgrade step in the
[changelog](../CHANGELOG.md). Other modules and attributes are
private, with or without an underscore, and so is the constructor of a class that is shown with
none. Names are used as in `import pxmap as px`."""

SECTIONS = {
    "Meshes": "Mesh Axis Config Transport convert dispatch",
    "Transforms": "pmap shard accumulate tensor_parallel linear pipeline plan local same_random",
    "Gradients": "value_and_grad grad Mean Sum global_norm clip_by_global_norm all_finite",
    "Modules and optimizers": "functional assign generate optimizer distributed",
    "Sharded arrays": "Sharded scatter gather gathered",
    "Data": "batches",
    "Checkpoints": "save load load_pretrained save_pretrained",
    "Collectives": "psum pmean pmax pmin all_gather psum_scatter all_to_all ppermute broadcast "
    "send recv axis_index axis_size barrier",
    "Launching and inspecting": "launch should_stop parallel_map explain trace load_fast_blas",
    "Trees": "tree.map tree.leaves",
    "Errors": "PxmapError",
}
# By public name: the class of what it makes, a name for one of those, and its public members.
RESULTS = {
    "Mesh": (px.Mesh, "mesh", "shape size rank device index stats to_dict from_dict"),
    "Axis": (px.Axis, "axis", "size shares transport"),
    "Config": (px.Config, "config", "bucket_mb timeout transport overlap compression strategy"),
    "Transport": (px.Transport, "transport", "connect"),
    "Mean": (px.Mean, "mean", "value weight"),
    "Sum": (px.Sum, "total", "value"),
    "Sharded": (px.Sharded, "sharded", "local shape dtype ndim"),
    "batches": (Batches, "batches", "epoch state_dict load_state_dict"),
    "optimizer": (Optimizer, "opt", "init update eval"),
    "pipeline": (Pipeline, "f", "place picture"),
    "plan": (Partition, "plan", "split microbatches layers stages"),
    "barrier": (Handle, "handle", "wait done"),
    "explain": (Explanation, "explanation", "arguments buckets traffic"),
    "trace": (Trace, "trace", "seconds slowest"),
}
# By attribute: the class of its entries, and their public fields.
ROWS = {
    "plan.layers": (Cost, "parameters gradients optimizer activations temporary memory flops"),
    "plan.stages": (Cost, "parameters gradients optimizer activations temporary memory flops"),
    "explanation.arguments": (Placed, "argument arrays layout bytes bytes_here"),
    "explanation.buckets": (Bucket, "bucket axis bytes"),
    "explanation.traffic": (Traffic, "axis transport operation calls bytes"),
}
NOT_CALLED = ("PxmapError", "Sharded", "Transport")


def signature(name, function):
    """The call, without annotations or `self`."""
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")


def entries(name):
    """The spelling and the docstring of a public name, and then of its result's members."""
    found = operator.attrgetter(name)(px)
    yield name if name in NOT_CALLED else signature(name, found), inspect.getdoc(found)
    cls, instance, members = RESULTS.get(name, (None, "", ""))
    for member in members.split():
        if member in getattr(cls, "__dataclass_fields__", ()):
            _, fields = ROWS.get(spelling := f"{instance}.{member}", (None, ""))
            yield spelling, fields and f"Each entry has `{'`, `'.join(fields.split())}`."
            continue
        found = getattr(cls, member)
        spelling = f"{cls.__name__ if inspect.ismethod(found) else instance}.{member}"
        yield signature(spelling, found) if callable(found) else spelling, inspect.getdoc(found)


def markdown(docstring):
    blocks = []
    for block in docstring.split("\n\n"):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif block.startswith("Args:\n"):
            block = re.sub(r"^    (\w+):", r"- `\1`:", block.removeprefix("Args:\n"), flags=re.M)
            block = re.sub(r"^ +", "  ", block, flags=re.M)
        blocks.append(block)
    return "\n\n".join(blocks)


def describe(name):
    (spelling, docstring), *members = entries(name)
    blocks = [f"### `{name}`", f"```text\npx.{spelling}\n```" * (name not in NOT_CALLED)]
    blocks.append(markdown(docstring))
    if members and not inspect.isclass(getattr(px, name)):
        cls, instance, _ = RESULTS[name]
        title = "### What `wait=False` gives" if cls is Handle else "#### What it gives"
        blocks += [f"{title}: `{instance}`", markdown(inspect.getdoc(cls) or "")]
    if fields := [f"`{spelling}`" for spelling, doc in members if not doc]:
        blocks.append(f"Attributes: {', '.join(fields)}.")
    blocks += [f"**`{spelling}`** {markdown(doc)}" for spelling, doc in members if doc]
    return "\n\n".join(filter(None, blocks))


def page():
    blocks = [INTRODUCTION]
    for title, names in SECTIONS.items():
        blocks += [f"## {title}", *map(describe, names.split())]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

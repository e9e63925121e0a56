"""Training steps on torch: the floor, torch's own parallelism, and pxmap."""

import functools
import inspect
import warnings

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pxmap as px
from benchmarks import bare, gloo, gpus, training, world
from benchmarks.suites.pipeline_step import pipeline_step
from benchmarks.systems import Systems
from benchmarks.torch_models import Model, build, cross_entropy
from benchmarks.workloads import LEARNING_RATE, RANKS, part

MICROBATCHES = 4
SYSTEMS = Systems()
CAN_BATCH_COPIES = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters


def adamw(params):
    return torch.optim.AdamW(params, lr=LEARNING_RATE, fused=True)


def native_step(model, optimizer, *, split):
    """The usual torch loop, on this rank's rows if `split`, else on the whole batch."""
    rank = world.rank()

    def step(batch):
        if split:
            batch = part(batch, rank)
        loss = cross_entropy(model(batch["x"]), batch["y"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def pxmap_step(workload, transform, *, donate=True, passes=1):
    """The usual pxmap loop, around `transform(train_step)`."""
    apply, params = px.functional(build(workload))
    opt = px.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    state = opt.init(params)

    def loss_fn(params, batch):
        if passes > 1:
            return sum(once(params, batch) for _ in range(passes)) / passes
        return once(params, batch)

    def once(params, batch):
        return cross_entropy(apply(params, batch["x"]), batch["y"])

    @transform
    def train_step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state, donate=donate), loss

    def step(batch):
        nonlocal params, state
        params, state, loss = train_step(params, state, batch)
        return loss

    return step


def one_device(workload):
    model = build(workload)
    return native_step(model, adamw(model.parameters()), split=False)


@SYSTEMS.add("floor")
def floor(workload):
    """Plain torch on half the batch, with no communication. All systems use fused AdamW."""
    model = build(workload)
    return native_step(model, adamw(model.parameters()), split=True)


@SYSTEMS.add("bare", bound_of=["pmap", "pmap-no-donate", "distributed"])
def bare_loop(workload):
    """The floor, and each rank sums half of the gradient in shared memory, with no checks."""
    return bare.replicated_step(build(workload), adamw)


@SYSTEMS.add("bare-sharded", bound_of=["shard-step", "shard-step-no-donate"])
def bare_sharded_loop(workload):
    """The same, and each rank updates half of the weights, which both read in shared memory."""
    return bare.sharded_step(build(workload), adamw)


@SYSTEMS.add("pmap")
def pmap(workload):
    """`px.pmap` with every default check on, and `donate=True`."""
    return pxmap_step(workload, px.pmap(axis="dp", mesh=px.Mesh(dp=RANKS)))


@SYSTEMS.add("pmap-no-donate")
def pmap_no_donate(workload):
    """The same with `donate=False`, so that each step returns new weights and state."""
    return pxmap_step(workload, px.pmap(axis="dp", mesh=px.Mesh(dp=RANKS)), donate=False)


@SYSTEMS.add(
    "ddp",
    settings=[{"batched_grad_copy": on} for on in (False, True)] if CAN_BATCH_COPIES else [{}],
    peer_of=["pmap", "pmap-no-donate", "distributed", "shard-step", "shard-step-no-donate"],
)
def ddp(workload, **setting):
    """DistributedDataParallel over Gloo on loopback, with bucket views and a static graph."""
    model = DistributedDataParallel(
        build(workload), gradient_as_bucket_view=True, static_graph=True, **setting
    )
    return native_step(model, adamw(model.parameters()), split=True)


@SYSTEMS.add("distributed")
def distributed(workload):
    """The usual torch loop with `px.distributed`."""
    model = build(workload)
    return native_step(model, px.distributed(adamw(model.parameters())), split=True)


@SYSTEMS.add("shard-step")
def shard_step(workload):
    """`px.shard(gather="step")` with every default check on, and `donate=True`."""
    return pxmap_step(workload, px.shard(gather="step", mesh=px.Mesh(dp=RANKS)))


@SYSTEMS.add("shard-step-no-donate")
def shard_step_no_donate(workload):
    """The same with `donate=False`."""
    return pxmap_step(workload, px.shard(gather="step", mesh=px.Mesh(dp=RANKS)), donate=False)


@SYSTEMS.add("shard-layer")
def shard_layer(workload):
    """`px.shard(gather="layer")`, with `donate=True`."""
    return pxmap_step(workload, px.shard(gather="layer", mesh=px.Mesh(dp=RANKS)))


@SYSTEMS.add("fsdp2", peer_of=["shard-layer"])
def fsdp2(workload):
    """`fully_shard` over Gloo, one group per layer, gathered again for the backward pass."""
    # The warning is about changing a layer's result in place, which these models never do.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    model, mesh = build(workload), init_device_mesh(workload.device, (RANKS,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return native_step(model, adamw(model.parameters()), split=True)


@SYSTEMS.add("tensor_parallel", workloads=["gpt"])
def tensor_parallel(workload):
    """`px.tensor_parallel` with the same plan as dtensor, and `donate=True`."""
    plan = {f"layers.*.{name}": "column" for name in ("q", "k", "v", "up")}
    plan |= {f"layers.*.{name}": "row" for name in ("proj", "down")}
    return pxmap_step(workload, px.tensor_parallel(plan=plan, mesh=px.Mesh(tp=RANKS)))


@SYSTEMS.add("dtensor", workloads=["gpt"], peer_of=["tensor_parallel"])
def dtensor(workload):
    """DTensor tensor parallelism over Gloo: q, k, v and up by column, proj and down by row."""
    model, mesh = build(workload), init_device_mesh(workload.device, (RANKS,))
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("proj", "down")}
    for block in model.layers[1:-1]:
        parallelize_module(block, mesh, plan)
    # One fused update cannot mix DTensors and plain tensors.
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]
    return native_step(model, adamw([{"params": split}, {"params": whole}]), split=False)


@SYSTEMS.add("pipeline")
def pipeline(workload):
    """`px.pipeline` with "1f1b", on the same two stage modules and microbatches as `1f1b`."""
    return pipeline_step(workload, MICROBATCHES, each="stage")


@SYSTEMS.add("pipeline-by-layer")
def pipeline_by_layer(workload):
    """The same with one `px.functional` for each layer, which costs a little on every call."""
    return pipeline_step(workload, MICROBATCHES, each="layer")


@SYSTEMS.add("1f1b", peer_of=["pipeline", "pipeline-by-layer"])
def one_f_one_b(workload):
    """`Schedule1F1B` over Gloo, with 4 microbatches and half of the layers on each stage."""
    layers, rank = build(workload).layers, world.rank()
    middle = len(layers) // 2
    model = Model(layers[:middle] if rank == 0 else layers[middle:])
    stage = PipelineStage(model, rank, RANKS, next(model.parameters()).device)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=cross_entropy)
    optimizer = adamw(model.parameters())

    def step(batch):
        losses = []
        if rank == 0:
            schedule.step(batch["x"])
        else:
            schedule.step(target=batch["y"], losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def with_a_slow_rank(workload, shares):
    mesh = px.Mesh(dp=px.Axis(RANKS, shares=shares))
    return pxmap_step(workload, px.pmap(mesh=mesh), passes=3 if world.rank() == 0 else 1)


@SYSTEMS.add("shares-1:3", workloads=["gpt"])
def unequal_shares(workload):
    """`pmap` with `shares=(1, 3)`, where rank 0 is slowed by computing its gradient three times."""
    return with_a_slow_rank(workload, (1, 3))


@SYSTEMS.add("shares-1:1", workloads=["gpt"], peer_of=["shares-1:3"])
def equal_shares(workload):
    """The same with equal shares."""
    return with_a_slow_rank(workload, None)


def main(options):
    if options.device == "cuda":
        if not (count := torch.cuda.device_count()):
            raise SystemExit("--device cuda needs a GPU, and a build of torch with CUDA")
        del SYSTEMS["bare"], SYSTEMS["bare-sharded"]  # they work in host memory
        shared = gpus.allow_sharing()
        torch.cuda.set_device(world.rank() % count)
        gpus.assert_nccl(px.Mesh(dp=RANKS), "cuda")
        world.say(f"On {torch.cuda.get_device_name()}: where Gloo is named below, read NCCL.")
        if shared:
            world.say(
                "The ranks take turns on one GPU and talk through sockets, so these times show "
                "neither bandwidth, overlap nor scaling."
            )
    to_array = functools.partial(torch.as_tensor, device=options.device)
    with gloo.process_group(device=options.device):
        training.compare(SYSTEMS, options, one_device=one_device, to_array=to_array)

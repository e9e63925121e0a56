"""Pure function transforms over named device meshes, for PyTorch and MLX."""

from pxmap import tree
from pxmap.checkpoint.loading import load
from pxmap.checkpoint.saving import save
from pxmap.collectives.api import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    barrier,
    broadcast,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
    recv,
    send,
)
from pxmap.context.transform import attention, context_parallel
from pxmap.data.loader import batches
from pxmap.errors import PxmapError
from pxmap.experts.transform import expert_parallel
from pxmap.generation.generate import generate
from pxmap.launch.blas import load_fast_blas
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import Axis, Config
from pxmap.mesh.stopping import should_stop
from pxmap.pipeline.partition import plan
from pxmap.pipeline.transform import pipeline
from pxmap.pool.calls import launch
from pxmap.pool.parallel_map import parallel_map
from pxmap.pretrained.loading import load_pretrained
from pxmap.pretrained.saving import save_pretrained
from pxmap.profiling.explain import explain
from pxmap.profiling.tracing import trace
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather, scatter
from pxmap.sharding.heterogeneous import convert, dispatch
from pxmap.sharding.layers import gathered
from pxmap.tensor.hook import linear
from pxmap.tensor.transform import tensor_parallel
from pxmap.train.distributed import distributed
from pxmap.train.functional import assign, functional
from pxmap.train.optimizer import all_finite, clip_by_global_norm, global_norm, optimizer
from pxmap.transforms import compiled as _compiled
from pxmap.transforms.accumulate import accumulate
from pxmap.transforms.grad import grad, value_and_grad
from pxmap.transforms.marks import Mean, Sum, local
from pxmap.transforms.pmap import pmap
from pxmap.transforms.randomness import same_random
from pxmap.transforms.shard import shard
from pxmap.transport.custom import Transport

_compiled.wrap_mx_compile()

__all__ = [
    "Axis",
    "Config",
    "Mean",
    "Mesh",
    "PxmapError",
    "Sharded",
    "Sum",
    "Transport",
    "accumulate",
    "all_finite",
    "all_gather",
    "all_to_all",
    "assign",
    "attention",
    "axis_index",
    "axis_size",
    "barrier",
    "batches",
    "broadcast",
    "clip_by_global_norm",
    "context_parallel",
    "convert",
    "dispatch",
    "distributed",
    "expert_parallel",
    "explain",
    "functional",
    "gather",
    "gathered",
    "generate",
    "global_norm",
    "grad",
    "launch",
    "linear",
    "load",
    "load_fast_blas",
    "load_pretrained",
    "local",
    "optimizer",
    "parallel_map",
    "pipeline",
    "plan",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_scatter",
    "recv",
    "same_random",
    "save",
    "save_pretrained",
    "scatter",
    "send",
    "shard",
    "should_stop",
    "tensor_parallel",
    "trace",
    "tree",
    "value_and_grad",
]

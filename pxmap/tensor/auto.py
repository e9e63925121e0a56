"""The plan that a model implies: the one that it publishes, or else that of its layers' names."""

import math

from pxmap import tree
from pxmap.tensor.outline import Outline, below, holders

#: Integer attributes that count a block's heads, or all of their features.
HEAD_COUNTS = frozenset(
    """heads n_head n_heads n_kv_heads num_attention_heads num_heads num_key_value_heads
    num_kv_heads all_head_size split_size""".split()  # noqa: SIM905
)
_COLUMNS = frozenset(
    """q_proj k_proj v_proj q_b_proj kv_b_proj wq wk wv query_proj key_proj value_proj
    query_key_value gate_proj up_proj w1 w3 fc1 c_fc dense_h_to_4h""".split()  # noqa: SIM905
)
_ROWS = frozenset("o_proj out_proj wo dense c_proj down_proj w2 fc2 dense_4h_to_h".split())  # noqa: SIM905
_FUSED_QKV = frozenset({"qkv_proj", "c_attn", "Wqkv", "wqkv"})
_FUSED_PAIR = frozenset({"gate_up_proj"})
_ENDS = {
    **dict.fromkeys(("embed_tokens", "wte", "word_embeddings", "tok_embeddings"), "embedding"),
    "lm_head": "column_gather",
}
#: Roles of transformers that ask for nothing here: the layer is whole, or its class says more.
_NO_ROLE = frozenset(
    {"embedding_colwise", "local_params", "moe_tp_experts", "replicate", "sequence_parallel"}
)


def implied_roles(outline: Outline) -> dict[str, str]:
    """Roles by the path of a layer. It is empty if there is nothing to split but embeddings."""
    roles, families = _published(outline), dict[str, dict[str, str]]()
    for path in filter(None, outline.layers):
        parent, _, name = path.rpartition(".")
        families.setdefault(parent, {})[name] = path
    for parent, children in families.items():
        named = _by_name(outline, children)
        published = [path for path in children.values() if path in roles]
        # transformers gathers a fused projection's result, which is split here, block by block.
        if not published or any(":" in role for role in named.values()):
            roles |= named
        for path in children.values():
            anatomy = outline.layers[path].anatomy
            # An adapter around the experts adds a whole array to their weights.
            if anatomy and anatomy.kind == "Experts" and not outline.layers[parent].adapts:
                roles[path] = "experts"
    if not any(
        role.startswith(("col", "row", "experts")) and _name(k) not in _ENDS
        for k, role in roles.items()
    ):
        return {}
    for path in outline.layers:
        if role := _ENDS.get(_name(path)):
            roles[path] = role
        if (role or roles.get(path, "").startswith("embedding")) and not _may_end(
            outline, path, roles[path]
        ):
            del roles[path]
    return roles


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _published(outline: Outline) -> dict[str, str]:
    roles = {}
    for path in filter(None, outline.layers):
        for model in holders(path):  # an outer model's plan wins
            plan = outline.layers[model].published if model in outline.layers else {}
            rest = path[len(model) :].lstrip(".")
            for pattern, role in plan.items():
                if _name(pattern) in (_name(rest), "*") and tree.matches(pattern, rest):
                    roles[path] = role
    return {path: role for path, role in roles.items() if role not in _NO_ROLE}


def _by_name(outline: Outline, children: dict[str, str]) -> dict[str, str]:
    """The roles of one layer's children, if they make a block."""
    known = children.keys() & (_COLUMNS | _ROWS | _FUSED_QKV | _FUSED_PAIR)
    found = {name: x for name in known if (x := outline.layers[children[name]].anatomy)}
    rows = known & _ROWS
    if len(found) < len(known) or len(rows) != 1 or known == rows:
        return {}
    roles, width = dict.fromkeys(known, "column"), found[row := rows.pop()].inputs
    for name in known & _FUSED_PAIR:
        roles[name] = "column:2"
    for name in known & _FUSED_QKV:  # the queries are as wide as the row layer's input
        keys, odd = divmod(found[name].outputs - width, 2)
        if keys > 0 and not odd and math.gcd(width, keys) == keys:
            roles[name] = f"column:{width // keys},1,1"
    if "kv_b_proj" in known and "kv_a_proj_with_mqa" in children:
        roles["kv_a_proj_with_mqa"] = "mla_kv_a_proj"
    return {children[name]: role for name, role in (roles | {row: "row"}).items()}


def _may_end(outline: Outline, path: str, role: str) -> bool:
    """Whether an embedding or a head can be split, along with all that share its weights."""
    wrapped = [below(path, name) for name in outline.layers[path].wrapped]
    if wrapped:
        return all(_may_end(outline, inner, role) for inner in wrapped)
    anatomy = outline.layers[path].anatomy
    if not anatomy or (anatomy.kind == "Embedding") != role.startswith("embedding"):
        return False
    users = {outline.unit(x) for name in outline.weights[path] for x in outline.users[name]}
    users = {
        outline.unit(x)
        for y in users
        for name in outline.weights[y]
        for x in outline.users.get(name, ())
    }
    return all(outline.layers[user].anatomy for user in users)

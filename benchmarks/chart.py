"""The docs' one chart: each transform's step time beside that of torch's own counterpart."""

import math

from benchmarks import tables
from benchmarks.workloads import WORKLOADS

# Names in the torch suite, and their labels. pxmap's systems come before their peer.
GROUPS = (
    {"pmap": "px.pmap", "shard-step": "px.shard, by step", "ddp": "DDP"},
    {"shard-layer": "px.shard, by layer", "fsdp2": "FSDP2"},
    {"tensor_parallel": "px.tensor_parallel", "dtensor": "DTensor"},
    {"pipeline": "px.pipeline", "1f1b": "Schedule1F1B"},
)
# Middle tones, which can be read on a light page and on a dark one.
OURS, PEER, INK = "#2f81f7", "#9198a1", "#768390"
LEFT, TOP, PANEL, BAR, ROW, GAP = 130, 56, 200, 130, 18, 10
LONGEST = 5  # times the floor; a longer bar is cut short


def _text(x, y, words, extra=""):
    return f'<text x="{x:.0f}" y="{y}"{extra}>{words}</text>'


def _bar(x, y, ratio, scale, colour):
    width = min(ratio, LONGEST) * scale
    label = tables.figure(ratio) + (" (cut)" if ratio > LONGEST else "")
    rect = f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{ROW - 5}" fill="{colour}"/>'
    return rect + _text(x + max(width, scale) + 4, y + 11, label)


def draw(over_floor):
    """An SVG. `over_floor["pmap / floor"]["gpt"]` is a ratio; what is absent gets no bar."""
    rows, y = [], TOP
    for group in GROUPS:
        for name, label in group.items():
            rows.append((y, label, over_floor.get(f"{name} / floor", {})))
            y += ROW
        y += GAP
    title = "Step time over the no-communication floor (dashed), two CPU ranks. Shorter is faster."
    parts = [f"<title>{title}</title>", _text(4, 16, title)]
    parts += [_text(LEFT - 8, at + 11, label, ' text-anchor="end"') for at, label, _ in rows]
    for i, workload in enumerate(WORKLOADS):
        x, found = LEFT + i * PANEL, [row for row in rows if workload in row[2]]
        scale = BAR / min(math.ceil(max(row[2][workload] for row in found)), LONGEST)
        parts.append(_text(x, TOP - 12, workload, ' font-weight="bold"'))
        for at, label, ratios in found:
            colour = OURS if label.startswith("px.") else PEER
            parts.append(_bar(x, at, ratios[workload], scale, colour))
        line = f"M{x + scale:.1f} {TOP - 6}V{y - GAP}"
        parts.append(f'<path d="{line}" stroke="{INK}" stroke-dasharray="3"/>')
    width = LEFT + len(WORKLOADS) * PANEL + 20
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" '
        f'viewBox="0 0 {width} {y}" font-family="sans-serif" font-size="12" fill="{INK}">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )

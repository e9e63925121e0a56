"""A rank's part of a batch is its rows of what one device would collate."""

import threading

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same, to_numpy

import pxmap as px

LENGTHS = np.random.RandomState(0).randint(1, 12, 72)
ROWS = [list(range(k + 1, k + 1 + n)) for k, n in enumerate(LENGTHS)]
gathered = px.pmap(lambda batch: batch, out_axes=0)


def pad(rows, fill=0, left=False, multiple=1):
    width = -(-max(map(len, rows)) // multiple) * multiple
    fills = [[fill] * (width - len(row)) for row in rows]
    return np.array([y + x if left else x + y for x, y in zip(rows, fills, strict=True)])


def images(rows):
    canvas = np.full(
        (len(rows), max(map(len, rows)), max(x[0] % 5 for x in rows) + 1), np.nan, "f4"
    )
    for image, row in zip(canvas, rows, strict=True):
        image[: len(row), : row[0] % 5 + 1] = row[0]
    return {"pixels": canvas}


#: Each with whether padding explains it, so that a rank need not collate all rows.
COLLATORS = {
    "right": (lambda x: {"ids": pad(x), "labels": pad(x, -100), "mask": pad(x) > 0}, True),
    "left": (lambda x: (pad(x, 7, True, 4), 0 * pad(x, 0, True, 4)), True),
    "both": (lambda x: [pad(x, 0, True), pad([[1] * (1 + y[0] % 7) for y in x], -1)], True),
    "images": (images, True),
    "positions": (lambda x: {"at": np.indices(pad(x).shape)[1], "ids": pad(x)}, False),
    "sorted": (lambda x: pad(sorted(x, key=len)), False),
    "cropped": (lambda x: np.array([y[: min(map(len, x))] for y in x]), False),
    "centred": (lambda x: np.array([y[0] - np.mean([z[0] for z in x]) for y in x], "f4"), False),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", COLLATORS)
def test_parts_are_rows_of_the_whole_batch(fw, name):
    make, by_parts = COLLATORS[name]
    sizes, rank, ranks = [], px.axis_index("dp"), px.axis_size("dp")

    def collate(rows):
        sizes.append(len(rows))
        return px.tree.map(fw.array, make(rows))

    own = [x for k, x in enumerate(ROWS) if k % 6 // (6 // ranks) == rank]
    for rows, size in (ROWS, 6), (iter(ROWS), 6), (px.local(own), 6 // ranks):
        for k, batch in enumerate(px.batches(rows, size, collate=collate)):
            sizes.clear()
            found, collated = gathered(batch), sizes.copy()
            wanted = collate(ROWS[6 * k : 6 * k + 6])
            px.tree.map(np.testing.assert_array_equal, *px.tree.map(to_numpy, (found, wanted)))
        assert (6 in collated) != by_parts


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=["", "workers"])
def test_a_loss_that_counts_padding_is_one_devices(fw, options):
    def loss(w, x):
        return ((w[x] - 1) ** 2).mean()

    w, step = fw.normal(0, 90), px.pmap(px.value_and_grad(loss))
    with px.Mesh(dp=-1, device={"torch": "cpu", "mlx": "mlx"}[fw.name]):
        for k, batch in enumerate(px.batches(ROWS[:33], 5, collate=pad, **options)):
            whole = fw.array(pad(ROWS[:33][5 * k : 5 * k + 5]))
            assert_close(step(w, batch), fw.value_and_grad(loss, w, whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_collators_of_transformers(fw, side):
    import transformers
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(k): k for k in range(100)}, "98"))
    special = {"pad_token": "0", "mask_token": "99", "padding_side": side}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    kind, sizes = {"return_tensors": "pt" if fw.name == "torch" else "np"}, []
    rows = [{"input_ids": x, "labels": x[:3]} for x in ROWS]
    plain = transformers.DataCollatorForSeq2Seq(tokenizer, **kind)
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, **kind)

    def collate(rows):
        sizes.append(len(rows))
        return plain(rows), masking([{"input_ids": x.pop("input_ids")} for x in rows])

    with px.Mesh(dp=-1, device={"torch": "cpu", "mlx": "mlx"}[fw.name]):
        for k, batch in enumerate(px.batches(rows, 6, collate=collate)):
            sizes.clear()
            found, masked = px.tree.map(to_numpy, gathered(batch))
            wanted = px.tree.map(to_numpy, plain(rows[6 * k : 6 * k + 6]))
            px.tree.map(np.testing.assert_array_equal, dict(found), dict(wanted))
            assert (masked["attention_mask"] == wanted["attention_mask"]).all()
            chosen = masked["labels"] != -100
            assert (masked["labels"] == wanted["input_ids"])[chosen].all()
            assert (masked["input_ids"] == wanted["input_ids"])[~chosen].all()
    assert sizes == [3]


@pytest.mark.ranks(2)
def test_batches_whose_rows_are_not_along_the_first_dimension():
    def widths(collate, **options):
        step = px.pmap(lambda batch: np.array([batch["x"].shape]), out_axes=0, **options)
        return [step(batch).tolist() for batch in px.batches(ROWS[:24], 4, collate=collate)]

    parts = [[ROWS[k : k + 2], ROWS[k + 2 : k + 4]] for k in range(0, 24, 4)]
    longest = [max(map(len, a + b)) for a, b in parts]
    assert widths(lambda x: {"x": pad(x).T}, in_axes=1) == [[[n, 2]] * 2 for n in longest]
    pairs = widths(lambda x: {"x": pad(x + [y[::-1] for y in x]), "tokens": sum(map(len, x))})
    assert pairs == [[[4, n]] * 2 for n in longest]
    packed = widths(lambda x: {"x": np.concatenate(x), "ends": np.cumsum(list(map(len, x)))})
    assert packed == [[[sum(map(len, x))] for x in pair] for pair in parts]
    with pytest.raises(px.PxmapError, match=r'batch\["causal"\] then differs.*fixed length'):
        widths(lambda x: {"x": pad(x), "causal": np.tri(pad(x).shape[1])})


@pytest.mark.ranks(2)
def test_rows_that_cannot_be_stacked_or_sent():
    with pytest.raises(px.PxmapError, match="differs from row to row"):
        gathered(next(iter(px.batches([torch.ones(1), torch.ones(2)], 2))))
    rows = [(threading.Lock(), x) for x in ROWS[:4]]
    [batch] = px.batches(rows, 4, collate=lambda rows: pad([x for _, x in rows]))
    assert_same(gathered(batch), pad(ROWS[:4]))

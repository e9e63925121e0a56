"""Small stacks of layers for the pipeline's tests, and their answers on one device."""

from frameworks import assert_close

import pxmap as px

SCHEDULES = ("gpipe", "1f1b", "interleaved")
WIDTH = 4


def stages(**axes):
    return px.Mesh(**axes, pp=-1, config=px.Config(timeout=40))


def dense(fw):
    return lambda p, x: x + fw.xp.tanh(x @ p["w"] + p["b"])


def weights(fw, count):
    return [
        {"w": fw.normal(i, WIDTH, WIDTH) / 2, "b": fw.normal(50 + i, WIDTH)} for i in range(count)
    ]


def batch(fw, rows, *middle):
    return fw.normal(100, rows, *middle, WIDTH), fw.normal(101, rows, *middle, WIDTH)


def squared_error(output, target):
    return ((output - target) ** 2).mean()


def in_order(layers, loss=None):
    """What a pipeline of these layers means."""

    def plain(params, given):
        x, target = given if loss else (given, None)
        for layer, p in zip(layers, params, strict=True):
            x = layer(p, x)
        result = loss(x, target) if loss else x
        return result.value if isinstance(result, px.Mean | px.Sum) else result

    return plain


def assert_trains_as(fw, f, plain, params, given, tolerance=2e-5):
    """With plain and with placed parameters, `f` has the loss and gradients of `plain`."""
    expected = fw.value_and_grad(plain, params, given)
    assert_close(px.value_and_grad(f)(params, given), expected, tolerance)
    assert_close(px.gather(px.value_and_grad(f)(f.place(params), given)), expected, tolerance)

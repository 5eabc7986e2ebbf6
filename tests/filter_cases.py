"""Seeded random calls of the image filters, and how their results are held against SciPy's."""

import random
from dataclasses import dataclass

import numpy as np
from scipy import ndimage as scipy_ndimage

from convsmith import ndimage

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
TYPES = ("uint8", "uint16", "int16", "float16", "float32", "float32", "float64", "int32")
GUARD = 32


def scipy_filter(name, x, *arguments, **keywords):
    if name in ("correlate", "convolve") and keywords.get("mode") == "reflect":
        # Four image widths out, SciPy's reflection reads before the array. NumPy's does not.
        reach = [(taps, taps) for taps in np.shape(arguments[0])]
        result = getattr(scipy_ndimage, name)(np.pad(x, reach, "symmetric"), *arguments, **keywords)
        return result[tuple(slice(taps, -taps) for taps, _ in reach)]
    if not name.endswith("_separable"):
        return getattr(scipy_ndimage, name)(x, *arguments, **keywords)
    line, output = getattr(scipy_ndimage, name.replace("_separable", "1d")), keywords.pop("output")
    return line(line(x, arguments[0], -2, np.float64, **keywords), arguments[1], -1, output, **keywords)


def embed(values, style, filler):
    """A flat buffer of `filler`, and a view of it that holds the values."""
    shape = values.shape[::-1] if style == "turned" else values.shape
    outer = {"pitched": (*shape[:-1], shape[-1] // 8 * 8 + 8), "gaps": tuple(size + 1 for size in shape)}.get(
        style, shape
    )
    buffer = np.full(np.prod(outer) + 2 * GUARD, filler, values.dtype)
    view = buffer[GUARD + (style == "gaps") :][: np.prod(outer)].reshape(outer)[tuple(map(slice, shape))]
    view = {"turned": view.T, "reversed": view[::-1]}.get(style, view)
    view[...] = values
    return buffer, view


@dataclass
class Call:
    name: str
    x: np.ndarray
    arguments: tuple
    keywords: dict
    result_type: str
    styles: tuple = ("dense", "dense")  # the second may be "new" or "in place"
    whole_weights: bool = False
    weights_on_device: bool = False

    def run(self, place, **options):
        """The result, once it is known that nothing around it was written."""
        buffer, view = embed(self.x, self.styles[0], 99)
        mirror = place.mirror(buffer)
        x = output = mirror.view_like(view)
        if self.styles[1] != "in place":
            buffer, view = embed(np.zeros(self.x.shape, self.result_type), self.styles[1], 99)
            mirror = place.mirror(buffer)
            output = mirror.view_like(view)
        arguments = [place.put(each) for each in self.arguments] if self.weights_on_device else self.arguments
        with place.options(**options):
            assert getattr(ndimage, self.name)(x, *arguments, output=output, **self.keywords) is output
        buffer, result = mirror.fetch(), view.copy()
        view[...] = 99
        assert (buffer == 99).all(), "bytes outside `output` were written"
        return result

    def check(self, place, **options):
        result = self.run(place, **options)
        integer = result.dtype.kind in "iu"
        wide = self.x.astype(np.float64)
        truth = scipy_filter(
            self.name, wide, *self.arguments, output=result.dtype if integer else float, **self.keywords
        )
        if integer:
            difference = (result - truth).astype(f"i{result.itemsize}")  # which wraps, as the results do
            assert np.abs(difference.astype(int)).max() <= (0 if self.whole_weights else 2)
            return
        gain = np.prod([np.abs(each).sum() + 1 for each in self.arguments if isinstance(each, np.ndarray)] or [64])
        sum_error = 1e-14 if result.itemsize == 8 else 1e-6
        rounding = np.finfo(result.dtype).eps
        # A sum of several passes is rounded to the result's type after each.
        floor = (rounding if self.name == "laplace" and self.x.ndim > 2 else sum_error) * gain * np.abs(wide).max()
        np.testing.assert_allclose(
            result, truth.astype(result.dtype), rtol=2 * rounding, atol=floor + 1e-7 * (rounding > 1e-4)
        )


def random_call(seed):
    chance, values = random.Random(seed), np.random.default_rng(seed)
    pick = chance.choice
    name = ndimage.__all__[seed % len(ndimage.__all__)]
    rank = pick((2, 2, 2, 3, 3, 4, 5) if "separable" in name else (1, 2, 2, 2, 3, 3, 4, 5))
    shape = [pick((1, 2, 3, 7, 12, 20, 41, 70) if rank < 4 else (2, 3, 5)) for _ in range(rank)]
    if rank == 3:
        shape[pick((0, 2))] = pick((2, 3, 4))
    dtype, whole = pick(TYPES), chance.random() < 0.5
    result_type = pick((dtype, dtype, dtype, "float32", "int16"))
    x = (values.random(shape) * (250 if dtype == "uint8" else 900) - 300 * (dtype[0] != "u")).astype(dtype)

    def weights(*sizes):
        return values.integers(-3, 4, sizes).astype(float) if whole else values.standard_normal(sizes) / 4

    def taps():
        return pick((1, 2, 3, 3, 4, 5, 9, 26))

    def origin(size):
        return chance.randint(-(size // 2), (size - 1) // 2)

    keywords, axis = {"mode": pick(MODES), "cval": pick((0, 7, 0 if whole else 2.5))}, chance.randrange(-rank, rank)
    if name in ("correlate", "convolve"):
        extended = chance.sample(range(rank), min(rank, 3))
        sizes = [min(taps(), 5 if len(extended) == 3 else 26) if each in extended else 1 for each in range(rank)]
        arguments, keywords["origin"] = (weights(*sizes),), [origin(size) for size in sizes]
    elif "separable" in name:
        arguments = (weights(taps()), weights(pick((taps(), taps(), 70))))
    elif name in ("correlate1d", "convolve1d"):
        size = pick((taps(), 70, 131))
        arguments, keywords = (weights(size),), keywords | {"axis": axis, "origin": origin(size)}
    elif name == "gaussian_filter1d":
        arguments, whole, keywords = (pick((0.6, 2.5)),), False, keywords | {"axis": axis, "order": pick((0, 1, 2, 3))}
    else:
        keywords["mode"] = pick((keywords["mode"], [pick(MODES) for _ in shape]))
        some = chance.sample(range(rank), min(rank, 2 if "int" in result_type else rank))  # SciPy may lose 1 to each
        arguments, whole = {
            "gaussian_filter": (([pick((0.7, 1.6)) * (each in some) for each in range(rank)],), False),
            "uniform_filter": (([pick((2, 3, 6)) if each in some else 1 for each in range(rank)],), False),
            "sobel": ((axis,), True),
            "laplace": ((), True),
        }[name]
        keywords["cval"] = pick((0, 7))
    styles = ("dense", "dense", "pitched", "gaps", "turned", "reversed")
    styles = (pick(styles), pick((*styles, "in place") if result_type == dtype else styles))
    on_device = name.startswith("co") and chance.random() < 0.4
    return Call(name, x, arguments, keywords, result_type, styles, whole and dtype != "float64", on_device)

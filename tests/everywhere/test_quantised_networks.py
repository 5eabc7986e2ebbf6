"""Quantised ONNX models against ONNX Runtime, and calibrated ones against their float originals."""

import numpy as np
import pytest

import convsmith as cs
from tests.models import noise, onnx_model
from tests.places import CPU, EMULATORS, GPUS, on
from tests.quantised import by_onnx_runtime, quantised_by_onnx_runtime

SOME = [CPU, EMULATORS[2], *GPUS]


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def residual_network():
    """A stem, a pool, a block with a shortcut and one without, a depthwise layer after SiLU, a concat and a head."""
    return onnx_model(
        """(float[n, 3, 20, 20] image) => (float[n, 10] scores) {
            [stem] a = Conv<pads = [1, 1, 1, 1]>(image, w0, b0)
            ar = Relu(a)
            p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(ar)
            [narrow] c = Conv<pads = [1, 1, 1, 1]>(p, w1)
            cr = Relu(c)
            [wide] d = Conv(cr, w2, b2)
            [shortcut] s = Conv(p, w3)
            e = Add(d, s)
            er = Relu(e)
            [again] f = Conv(er, w4)
            g = Add(f, er)
            gate = Sigmoid(g)
            h = Mul(g, gate)
            [depthwise] i = Conv<pads = [1, 1, 1, 1], group = 64>(h, w5)
            j = Concat<axis = 1>(i, h)
            [last] k = Conv(j, w6)
            kr = Relu(k)
            m = GlobalAveragePool(kr)
            flat = Flatten(m)
            [head] scores = Gemm<transB = 1>(flat, w7, b7)
        }""",
        **{"w0": (32, 3, 3, 3), "w1": (32, 32, 3, 3), "w2": (64, 32, 1, 1), "w3": (64, 32, 1, 1), "w4": (64, 64, 1, 1)},
        **{"w5": (64, 1, 3, 3), "w6": (32, 128, 1, 1), "w7": (10, 32), "b0": (32,), "b2": (64,), "b7": (10,)},
    )


SAMPLES, IMAGES = [noise(count, 3, 20, 20) for count in (4, 5)], noise(2, 3, 20, 20)


def results(engine):
    return [step.result.split()[1] for step in engine.explain().steps if step.kind == "conv"]


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        pytest.param(place, settings, id=f"{place}-{name}", marks=[pytest.mark.gpu] * (place in GPUS))
        for name, settings in {
            "default": {"per_channel": True},
            "unsigned": {"activations": "QUInt8", "weights": "QUInt8"},
            "symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
            "operators": {"form": "QOperator", "activations": "QUInt8", "per_channel": True, "reduce_range": True},
        }.items()
        for place in (SOME if name == "default" else [CPU, GPUS[2]])
    ],
)
def test_a_model_that_onnx_runtime_quantised(place, settings, tmp_path):
    model = quantised_by_onnx_runtime(residual_network(), SAMPLES, tmp_path, **settings)
    with place.options():
        engine = cs.compile(model, IMAGES)
    assert relative_error(engine(IMAGES), by_onnx_runtime(model, IMAGES)[0]) < 0.01
    assert engine.explain().notes == []
    if "weights" not in settings:  # those with zero points take a second convolution
        assert set(results(engine)) <= {"int8", "uint8", "float32"}
        assert set(results(engine)[:-1]) <= {"int8", "uint8"}
        assert len(engine.explain().steps) <= 16


@on([CPU, EMULATORS[0], *GPUS])
@pytest.mark.parametrize(("channels", "groups", "filters"), [(32, 1, 16), (3, 1, 8), (16, 16, 16)])
@pytest.mark.parametrize("constant", [True, False], ids=["constant", "given"])
def test_conv_integer_pads_with_its_zero_point(place, channels, groups, filters, constant):
    random = np.random.default_rng(0)
    x = random.integers(256, size=(2, channels, 7, 9), dtype=np.uint8)
    weight = random.integers(-128, 128, (filters, channels // groups, 3, 3), dtype=np.int8)
    x_zero, w_zero = np.array(201, np.uint8), random.integers(-9, 9, filters, dtype=np.int8) * np.int8(not constant)
    given = "" if constant else f", uint8 xz, int8[{filters}] wz"
    model = onnx_model(
        f"""(uint8[2, {channels}, 7, 9] x{given}) => (int32[?, ?, ?, ?] y) {{
            y = ConvInteger<pads = [1, 2, 0, 1], group = {groups}>(x, w, xz, wz)
        }}""",
        w=weight,
        **({"xz": x_zero, "wz": w_zero} if constant else {}),
    )
    with place.options():
        y = cs.compile(model)(x, *(() if constant else (x_zero, w_zero)))
    centred = (x - x_zero.astype(float), weight - w_zero.astype(float).reshape(-1, 1, 1, 1))
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, CPU.conv2d(*centred, padding=((1, 0), (2, 1)), groups=groups))


@on(SOME)
def test_a_calibrated_network_stays_in_eight_bits(place):
    with place.options():
        engine = cs.compile(residual_network(), IMAGES, dtype="int8", calibration=SAMPLES)
    assert relative_error(engine(IMAGES), by_onnx_runtime(residual_network(), IMAGES)[0]) < 0.03
    assert results(engine) == ["uint8", "uint8", "uint8", "int8", "int8", "uint8", "float32"]
    assert engine.explain().notes == []


@on([CPU, GPUS[2]])
def test_a_network_calibrated_for_float8(place):
    with place.options():
        engine = cs.compile(residual_network(), IMAGES, dtype="float8_e4m3fn", calibration=SAMPLES)
    assert relative_error(engine(IMAGES), by_onnx_runtime(residual_network(), IMAGES)[0]) < 0.1
    assert results(engine) == ["float8_e4m3fn"] * 6 + ["float32"]


@on([CPU, EMULATORS[1], *GPUS])
def test_one_convolution_with_float32_planes_outside_and_int8_inside(place):
    sides = "832, 1920" if place.device == "cuda" else "13, 30"
    model = onnx_model(
        f"(float[1, 32, {sides}] x) => (float[1, 32, {sides}] y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w, b) }}",
        w=(32, 32, 3, 3),
        b=(32,),
    )
    x = noise(1, 32, *map(int, sides.split(",")))
    with place.options():
        engine = cs.compile(model, dtype="int8", calibration=[x])
    assert relative_error(engine(x), by_onnx_runtime(model, x)[0]) < 0.02
    for report in (engine.explain(), engine.profile(x)):
        assert report.steps[0].name == "bridge: x from float32 NCHW to int8 NHWC"
        assert bool(report.steps[0].launches) == (place is not CPU)
        assert "float32 NCHW" in report.steps[-1].name


@on([CPU, EMULATORS[2], GPUS[2]])
def test_a_traced_function_gives_what_the_operators_do(place):
    random = np.random.default_rng(0)
    x, w = (random.integers(-128, 128, shape, dtype=np.int8) for shape in ((1, 6, 6, 32), (32, 3, 3, 32)))
    scale, bias = random.uniform(1e-4, 1e-3, 32).astype(np.float32), random.integers(2**25, size=32, dtype=np.int32)

    def layers(x):
        y = cs.conv2d(x, w, padding=1, layout="NHWC", epilogue=lambda y: cs.relu(y * scale), out_dtype="uint8")
        return cs.conv2d(y, w, bias, layout="NHWC", epilogue="relu")

    with place.options():
        engine = cs.compile(layers, x)
    with CPU.options():
        np.testing.assert_array_equal(engine(x), layers(x))
    assert results(engine) == ["uint8", "int32"]


@on([EMULATORS[1], GPUS[2]])
@pytest.mark.parametrize("where", ["network", "layer"])
def test_a_precision_reaches_a_networks_kernels(place, where):
    x, w = noise(4, 64, 12, 12), noise(64, 64, 3, 3)
    outer, inner = ("tf32", "full") if where == "network" else ("full", "tf32")
    with place.options(family="mma"):
        engine = cs.compile(lambda x: cs.conv2d(x, w, precision=inner), x, precision=outer)
    assert any("tf32" in launch.name for launch in engine.explain().launches)
    assert 1e-5 < relative_error(engine(x), CPU.conv2d(x, w)) < 1e-3
    assert engine.check(x).ok


@on([CPU, EMULATORS[0], GPUS[2]])
def test_an_average_pool_reads_the_codes_that_a_convolution_does(place):
    x, w = noise(2, 16, 6, 6), noise(16, 16, 1, 1)

    def layers(x):
        y = cs.conv2d(x, w, epilogue="relu")
        return cs.conv2d(y, w), cs.avg_pool2d(y, 3, 1, 1)

    with place.options():
        engine = cs.compile(layers, x, dtype="int8", calibration=x)
    with CPU.options():
        assert relative_error(engine(x)[1], cs.compile(layers, x)(x)[1]) < 0.02
    first = next(step for step in engine.explain().steps if step.kind == "conv")
    assert "2x16x6x6 uint8" in first.result  # a chain of both layers has two results


@pytest.mark.parametrize(("scale", "clamps"), [(6 / 255, 0), (4 / 255, 0), (12 / 255, 1)])
def test_a_clamp_is_left_to_the_store_only_if_that_saturates_first(scale, clamps):
    model = onnx_model(
        """(float[1, 8, 6, 6] x) => (uint8[1, 8, 6, 6] y) {
            a = Conv(x, w)
            b = Clip(a, low, high)
            y = QuantizeLinear(b, scale, zero)
        }""",
        w=np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1),
        **{name: np.array(value, np.float32) for name, value in {"low": 0, "high": 6, "scale": scale}.items()},
        zero=np.array(0, np.uint8),
    )
    x = 8 * noise(1, 8, 6, 6)
    with EMULATORS[1].options():
        engine = cs.compile(model, x)
    np.testing.assert_array_equal(engine(x), by_onnx_runtime(model, x)[0])
    epilogue = engine.explain().launches[0].source.partition("struct Epilogue {")[2]
    assert epilogue.count("ptx::minimum") == clamps

"""The command line, as a user meets it."""

import json

import numpy as np
import pytest

import convsmith as cs
from convsmith.bench.layers import read_suite, suite_names
from convsmith.cli import trial

pytestmark = pytest.mark.usefixtures("no_gpu")
HEADER = "name,n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w,dil_h,dil_w,groups"


@pytest.mark.parametrize(
    "command",
    [
        "",
        "cache list",
        *["demo", "conv", "explain", "source", "run", "build", "runtime", "filter", "bench", "cache", "doctor"],
    ],
)
def test_help(convsmith, command):
    assert "Usage" in convsmith(f"{command} --help")


@pytest.mark.parametrize(
    "line",
    [
        "1x3x32x32 8x3x7x7 --stride 2 --padding 3 --dtype float16 --tune full",
        "2_9_8_4 6_3_2_2 --layout nhwc --groups 2 --padding 0,1,2,0 --padding-mode circular --flip --bias "
        "--epilogue gelu",
        "4x50 6x4x3 --channels-last --padding same --dilation 2 --dtype bfloat16 --out-dtype float32",
        "1x4x5x6x7 6x2x3x2x3 --groups 2 --padding 2,0,1,1,1,1 --padding-mode replicate --stride 1,2,1 --bias --flip",
        "1x5x6x7x4 6x3x2x3x4 --layout NHWC --padding 1 --padding-mode reflect --direction dgrad",
        "2x4x30 6x4x5 --stride 2 --direction wgrad",
    ],
)
def test_conv(convsmith, line):
    outcome = json.loads(convsmith(f"conv {line} --json"))
    assert outcome["device"] == "cpu"
    assert outcome["time_us"] > 0
    assert 0 < outcome["max_error"] < 0.01
    assert "agrees with float64" in convsmith(f"conv {line}")


def test_the_check_can_fail():
    x = np.ones((1, 2, 3, 3), np.float32)
    with pytest.raises(cs.DeviceError, match="1 of 1 outputs differ"):
        trial._checked(np.full((1, 1, 1, 1), 18.1, np.float32), cs.conv2d, [x, x], {})
    with pytest.raises(cs.DeviceError, match="18 of 18 outputs differ"):
        trial._checked(1.1 * x, cs.conv2d_weight, [x, x.shape, x[:, :1, :1, :1]], {})


def test_explain_and_source(convsmith, tmp_path):
    layer = "8x8x8x16 16x4x4x16 --layout NHWC --padding 1 --bias --epilogue relu --dtype float32 --arch sm_75"
    assert "not mma" in convsmith(f"explain {layer}")
    (launch,) = json.loads(convsmith(f"explain {layer} --config split_k=1 --json"))["launches"]
    source = convsmith(f"source {layer} --config split_k=1")
    assert f"{launch['name']}(" in source
    assert "#include" not in source
    convsmith(f"source {layer} --config split_k=1 -o {tmp_path}/kernel.cu")
    assert (tmp_path / "kernel.cu").read_text() == source


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv 1x3xbig 8x3x3x3", "INPUT is '1x3xbig'"),
        ("conv 1x3x8x8 8x4x3x3", "has 3 channels"),
        ("conv 1x3x8x8 8x3x3x3 --stride 0", "stride is"),
        ("conv 1x3x8x8 8x3x3x3 --config split_k", "--config is 'split_k'"),
        ("conv 1x3x8x8 8x3x3x3 --device cuda", "no NVIDIA driver"),
        ("conv 1x3x8x8 8x3x3x3 --direction back", "fprop, dgrad, wgrad"),
        ("conv 1x3x8x8 8x3x3x3 --direction dgrad --bias", "--bias is for fprop"),
        ("explain 1x3x8x8 8x4x3x3 --direction wgrad", "has 3 channels"),
        ("bench filters --direction wgrad", "device times of layers"),
        ("source 1x3x8x8 8x3x3x3", "pass --arch"),
        ("bench resnet51", "suite is 'resnet51'"),
        ("bench large --layers nothing", "matches no layer"),
        ("bench volumes --variants", "only those in two dimensions"),
        ("bench audio --layout NCW", "no NVIDIA driver"),
        ("source 1x8x4x4x4 8x8x3x3x3 --arch sm_80 --standalone", "drop --standalone"),
        ("bench large", "no NVIDIA driver"),
        ("cache import missing.json", "missing.json"),
        ("cache export no/such/folder.json", "no/such/folder.json"),
    ],
)
def test_errors_are_messages(convsmith, line, message):
    assert message in convsmith(line, fails=True)


def test_demo_and_cache(convsmith, cache, tmp_path):
    outcome = json.loads(convsmith("demo --json"))
    assert [layer["device"] for layer in outcome["layers"]] == ["cpu"] * 3
    assert {build["arch"] for build in outcome["builds"]} == {"sm_75", "sm_80", "sm_90"}
    assert json.loads(convsmith("cache list --json"))["binaries"]["count"] == len(outcome["builds"])
    assert "Wrote 0" in convsmith(f"cache export {tmp_path}/all.json")
    assert "Took 0 of 0" in convsmith(f"cache import {tmp_path}/all.json")
    (cache / "binaries" / "notes.bin").write_text("the user's own")
    assert "Deleted 0" in convsmith("cache clear --tuning")
    convsmith("cache clear")
    assert [path.name for path in cache.rglob("*.*")] == ["notes.bin"]


def test_doctor_says_what_to_install(convsmith):
    findings = json.loads(convsmith("doctor --json"))
    assert not findings["gpu"]["ok"]
    assert "Install the driver" in findings["gpu"]["detail"]
    assert findings["convolution"] == {"ok": True, "detail": "a test ran on cpu"}


def test_suites(tmp_path):
    assert all(read_suite(name) for name in suite_names())
    file = tmp_path / "mine.csv"
    file.write_text(f"\ufeff{HEADER}\r\n\r\na, 1.0,8,9,9,4,3,3,1,1,2,2,1,1,1\r\n".replace(",", ";"))
    assert read_suite(str(file))[0].outputs == (5, 5)
    file.write_text(f"{HEADER}\na,1,8,9,9,4,3,3,1,1,0,2,1,1,1\n")
    with pytest.raises(cs.InvalidProblem, match=r"line 2 .* '0' for stride_h"):
        read_suite(str(file))


def test_source_passes_over_a_relayout(convsmith):
    line = "source 8x256x14x14 256x256x3x3 --dtype float16 --arch sm_90"
    assert convsmith(line).startswith("// wgmma")
    assert convsmith(f"{line} --launch 1").startswith("// relayout")


@pytest.mark.parametrize("direction", ["dgrad", "wgrad"])
@pytest.mark.parametrize(
    "layer",
    [
        "2x6x9x8 4x3x3x2 --groups 2 --stride 2,1 --padding 2,0,1,1 --padding-mode reflect --flip --epilogue relu",
        "9x8x16 16x3x3x16 --layout NHWC --stride 2 --padding same --dtype float16 --device emulator",
        "2x4x11 6x4x3 --stride 3 --padding 2 --dilation 2 --padding-mode circular --channels-last",
        "0x3x3x3 3x3x3x3",
    ],
)
def test_a_gradient_is_checked(convsmith, layer, direction):
    assert "agrees with float64" in convsmith(f"conv {layer} --direction {direction}")


@pytest.mark.parametrize("direction", ["dgrad", "wgrad"])
def test_explain_and_source_take_a_direction(convsmith, direction):
    layer = f"32x128x28x28 256x128x3x3 --stride 2 --channels-last --dtype float16 --arch sm_90 --direction {direction}"
    assert json.loads(convsmith(f"explain {layer} --json"))["launches"][0]["name"].startswith(f"wgmma_{direction}")
    assert convsmith(f"source {layer}").startswith(f"// wgmma_{direction}")


def test_a_suites_columns_say_its_dimensions(tmp_path):
    file = tmp_path / "mine.csv"
    file.write_text("Name;N;C;W;K;S;Stride;Pad;Dilation;Groups;Transposed\nup;1;512;800;256;16;8;4;1;1;1\n")
    (layer,) = read_suite(str(file))
    assert layer.operand_shapes(layer.direction_of("fprop")) == ((1, 512, 800), (512, 256, 16))
    assert layer.shapes[0] == (1, 256, 6400)
    assert read_suite("volumes")[2].outputs == (64, 64, 64)
    file.write_text("name,n,c,d,h,w,k,t,r,s,stride_d,stride_h,stride_w,pad_h,pad_w,groups\na" + ",1" * 15)
    with pytest.raises(cs.InvalidProblem, match="names each of pad_d once"):
        read_suite(str(file))

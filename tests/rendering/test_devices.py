"""Device allocation, GPU set-up and `doctor`, with fake GPUs."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec, module_from_spec
from types import ModuleType

import pytest
import zstandard
from click.testing import CliRunner

import synth
from synth.blender import client
from synth.blender.protocol import BlenderInfo, Denoiser, DeviceAllocation, GpuInfo
from synth.cli import main
from synth.ipc.client import SubprocessExitError, describe_exit
from synth.rendering.device_allocation import DeviceRequest, allocate_devices, describe_allocations
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils import concurrency
from synth.utils.progress import NULL_PROGRESS

FULL_HD = 1920 * 1080
H100 = GpuInfo("OPTIX", "CUDA_H100_0000:c1:00_OptiX", "H100", True, True, 79 * 10**9)
GTX_1050_TI = GpuInfo(
    "OPTIX", "CUDA_GTX_0000:01:00_OptiX", "GTX 1050 Ti", False, True, 3_600_000_000
)


@pytest.fixture
def devices(monkeypatch):
    """Return `synth.blender.devices`, with stubs for the modules that only Blender provides."""
    for name in ("bpy", "cycles"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    spec = find_spec("synth.blender.devices")
    module = module_from_spec(spec)  # not in `sys.modules`, so no other test gets the stubs
    spec.loader.exec_module(module)
    return module


def allocate(gpus=(), core_count=16, memory_bytes=128e9, frame_count=1000, process_count=None):
    request = DeviceRequest(process_count=process_count)
    return allocate_devices(request, gpus, FULL_HD, core_count, memory_bytes, frame_count)


@pytest.mark.parametrize(
    ("host", "expected_thread_counts"),
    [
        ({"core_count": 2}, [2]),
        ({"core_count": 18}, [4, 4, 5, 5]),
        ({"core_count": 64, "memory_bytes": 5e9}, [32, 32]),
        ({"core_count": 64, "frame_count": 1}, [64]),
        ({"core_count": 2, "process_count": 3}, [1, 1, 1]),
    ],
)
def test_allocate_devices_on_cpu_divides_cores_within_the_memory_limit(
    host, expected_thread_counts
):
    assert [allocation.thread_count for allocation in allocate(**host)] == expected_thread_counts


def test_allocate_devices_with_gpus_gives_each_a_process_and_a_large_one_several():
    assert [allocation.gpu for allocation in allocate([H100, GTX_1050_TI], core_count=2)] == [
        H100,
        GTX_1050_TI,
    ]
    assert [allocation.gpu for allocation in allocate([GTX_1050_TI, H100])] == [
        GTX_1050_TI,
        *[H100] * 4,
    ]
    assert len(allocate([replace(H100, free_bytes=None)])) == 1


@pytest.mark.parametrize(
    ("gpu", "expected_suffix"),
    [
        (H100, "H100 (OptiX), in 5 processes, denoised by OpenImageDenoise on the GPU"),
        (GTX_1050_TI, "OptiX on the GPU as the GPU cannot run OpenImageDenoise"),
        (
            replace(GTX_1050_TI, supports_optix_denoiser=False),
            "CPU as the GPU cannot run OpenImageDenoise",
        ),
        (replace(GTX_1050_TI, free_bytes=10**9), "CPU as the GPU has too little free memory"),
    ],
)
def test_describe_allocations_with_gpu_names_the_denoiser(gpu, expected_suffix):
    assert describe_allocations(BlenderInfo("5.0.1", (gpu,)), allocate([gpu])).endswith(
        expected_suffix
    )


def test_configure_renderer_with_gpu_selects_it_and_its_denoiser(monkeypatch):
    monkeypatch.setattr(client, "SESSION_CLASS_PATH", "tests.rendering.faulty:FakeGpuSession")
    monkeypatch.setenv("PATH", "")  # hides a real nvidia-smi
    with client.BlenderClient() as blender:
        gtx_allocation, rtx_allocation = allocate(blender.query_info(gpus=True).gpus)
        for allocation, denoiser in (
            (gtx_allocation, "OPTIX"),
            (rtx_allocation, "OPENIMAGEDENOISE"),
        ):
            renderer = blender.configure_renderer("standard", allocation, False)
            assert blender.call("get_device_settings") == (
                "GPU",
                "OPTIX",
                [allocation.gpu.name],
                denoiser,
                True,
            )
            assert (renderer.device, renderer.card) == ("OPTIX", allocation.gpu.name)
        assert (gtx_allocation.denoiser, rtx_allocation.denoiser) == (
            Denoiser.OPTIX,
            Denoiser.OIDN_GPU,
        )
        with pytest.raises(
            SubprocessExitError, match="H100 no longer answers"
        ):  # this error type stops no other worker
            blender.configure_renderer("standard", DeviceAllocation(H100), False)


def test_query_info_with_outdated_driver_names_the_gpu_and_the_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "SESSION_CLASS_PATH", "tests.rendering.faulty:FakeGpuSession")
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\necho 'Tesla T4, 535.104.05'; echo 'NVIDIA L4, 580.65.06'\n")
    nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with client.BlenderClient() as blender:
        blender.call("remove_supported_gpus")
        blender_info = blender.query_info(gpus=True)
    assert describe_allocations(blender_info, [DeviceAllocation()]).splitlines()[1:] == [
        "Tesla T4 has driver 535.104.05; Cycles needs 580 or newer. Update the driver.",
        "NVIDIA GeForce RTX 3060 has a driver that is too old; Cycles needs 580 or newer. "
        "Update the driver.",
    ]
    with pytest.raises(synth.SynthError, match=r"Tesla T4 has driver 535\.104\.05"):
        DeviceRequest("gpu").require_device(blender_info)


def test_render_on_gpu_without_one_raises_and_writes_nothing(
    tiny_scene_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(client.BlenderClient, "query_info", lambda *_: BlenderInfo("5.0.1", ()))
    with pytest.raises(synth.SynthError, match="finds no GPU"):
        synth.render(tiny_scene_path, tmp_path / "out", device="gpu")
    assert not list(tmp_path.iterdir())


def test_render_frame_while_loading_kernels_reports_status(tiny_scene_path):
    with RenderJob(tiny_scene_path, Overrides(), NULL_PROGRESS).open_renderer("cpu") as renderer:
        reports = []
        renderer.blender.on_status = reports.append
        renderer.render_frame(0)
    assert True in reports and reports[-1] is False


def test_add_nvidia_details_sets_memory_and_compute_capability(devices, monkeypatch):
    table = "00000000:01:00.0, 3500, 6.1\r\n00000000:C1:00.0, 80000, 9.0\r\n"
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: table)
    details = [
        (gpu.free_bytes >> 20, gpu.compute_capability)
        for gpu in devices.add_nvidia_details((H100, GTX_1050_TI))
    ]
    assert details == [(80000, (9, 0)), (3500, (6, 1))]


@pytest.mark.skipif(not shutil.which("ptxas"), reason="NVIDIA's assembler is not installed")
def test_ensure_kernel_assembles_only_a_missing_kernel(devices, tmp_path):
    ptx = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry trace() { ret; }\n"
    (tmp_path / "kernel_compute_75.ptx.zst").write_bytes(zstandard.compress(ptx))
    (tmp_path / "kernel_sm_86.cubin.zst").touch()
    for capability in ((8, 6), (8, 9), (9, 0)):
        devices.ensure_kernel(tmp_path, capability)
    assert len(list(tmp_path.glob("*.cubin.zst"))) == 2
    binary = zstandard.decompress((tmp_path / "kernel_sm_90.cubin.zst").read_bytes())
    assert binary.startswith(b"\x7fELF") and b"trace" in binary


def test_describe_exit_with_gpu_error_gives_a_hint():
    assert "--processes 1" in describe_exit(1, "RuntimeError: Error: System is out of GPU memory")
    assert "Update its driver" in describe_exit(
        1, "RuntimeError: Error: Failed to load CUDA kernel"
    )


def test_describe_exit_with_other_error_mentions_neither_gpu_nor_memory():
    message = describe_exit(1, "RuntimeError: Error: Cannot read chip/metal.png")
    assert "chip/metal.png" in message and "GPU" not in message and "memory" not in message


def test_usable_resources_in_a_container_follow_cgroup_limits(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("only Linux has control groups")
    monkeypatch.setattr(concurrency, "_CGROUP_ROOT", tmp_path)
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("12345\n")
    assert (concurrency.count_usable_cores(), concurrency.get_usable_memory_bytes()) == (1, 12345)
    (tmp_path / "memory.max").write_text("max\n")
    assert concurrency.get_usable_memory_bytes() > 12345


def test_doctor_on_cpu_times_a_frame(tiny_scene_path, monkeypatch):
    monkeypatch.setattr("synth.rendering.diagnostics.TIMED_SCENE", str(tiny_scene_path))
    monkeypatch.setattr("synth.rendering.diagnostics.TIMED_RESOLUTION", (32, 24))
    report = synth.doctor(device="cpu")
    assert report.blender.startswith("5.") and report.libraries["core"]["numpy"]
    assert not report.problems and report.timings[0].frame_s > 0
    assert "Frame on CPU" in str(report)


def test_doctor_when_blender_fails_to_start_reports_it(monkeypatch):
    monkeypatch.setattr(client, "SESSION_CLASS_PATH", "no_such_module:Session")
    result = CliRunner().invoke(main, ["doctor", "--json"])
    report = json.loads(result.output)
    assert result.exit_code == 1 and report["blender"] is None and report["cores"] >= 1
    assert "no_such_module" in report["problems"][0]


def test_doctor_with_json_prints_compile_message_to_stderr(monkeypatch):
    def compile_kernels(report, request, progress):
        progress.log_message("Compiling")

    monkeypatch.setattr("synth.rendering.diagnostics._check_blender", compile_kernels)
    result = CliRunner().invoke(main, ["doctor", "--json"])
    assert result.stderr == "Compiling\n" and json.loads(result.stdout)["cores"]

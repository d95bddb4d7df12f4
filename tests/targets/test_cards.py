"""Each GPU is planned for with its own figures."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import spec
from xla_ws import backend, jax_internals, options
from xla_ws.jax_internals import Lowering
from xla_ws.launch.config import LaunchConfig
from xla_ws.rewriter import ModuleRewriter
from xla_ws.targets import cards, cuda_driver
from xla_ws.targets.cards import CARDS

SXM, PCIE, SLICE = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
REAL_LIBRARY = cuda_driver._library


def gpu(kind, sms, shared_memory=232448, capability="9.0"):
    return SimpleNamespace(
        platform="gpu",
        compute_capability=capability,
        device_kind=kind,
        core_count=sms,
        shared_memory_per_block_optin=shared_memory,
    )


class Driver:
    """Stands in for libcuda. A device is its name, its two clocks in MHz and its bus's width."""

    def __init__(self, *devices, status=0):
        self.devices, self.status = devices, status

    def answer(self, pointer, value):
        pointer.contents.value = value
        return self.status

    def cuDriverGetVersion(self, result):
        return self.answer(result, 12080)

    def cuDeviceGetCount(self, result):
        return self.answer(result, len(self.devices))

    def cuDeviceGet(self, result, ordinal):
        return self.answer(result, ordinal)

    def cuDeviceGetName(self, result, size, device):
        result.value = self.devices[device][0].encode()

    def cuDeviceGetAttribute(self, result, attribute, device):
        _, clock, memory_clock, width = self.devices[device]
        return self.answer(
            result, {13: 1000 * clock, 36: 1000 * memory_clock, 37: width}[attribute]
        )


@pytest.fixture(autouse=True)
def install(monkeypatch):
    """There is no driver until a test installs one."""
    install = lambda driver: monkeypatch.setattr(cuda_driver, "_library", lambda: driver)
    install(None)
    return install


def test_the_reference_cards_keep_their_measured_figures(install):
    install(Driver((SXM, 1000, 1000, 1024)))
    assert backend.card_of(gpu(SXM, 132)) == CARDS["h100"]
    assert backend.card_of(gpu("NVIDIA H200", 132)) == CARDS["h200"]


def test_any_other_has_the_figures_that_the_driver_gives_for_its_name(install):
    install(Driver((SXM, 1980, 2619, 5120), ("Unheard of", 990, 2619, 1280)))
    card = backend.card_of(gpu("Unheard of", 60, shared_memory=100_000))
    assert (card.sms, card.shared_memory) == (60, 100_000)
    assert card.bandwidth == pytest.approx(CARDS["h100"].bandwidth / 4, rel=0.01)
    assert card.clock == pytest.approx(CARDS["h100"].clock / 2)
    assert cuda_driver.major_version() == 12


@pytest.mark.parametrize("driver", [None, Driver((PCIE, 1, 1, 1), status=3)])
@pytest.mark.parametrize(
    "kind, sms, family, terabytes, teraflops",
    [
        (PCIE, 114, "h100", 1.83, 559),
        ("NVIDIA H100 NVL", 132, "h100", 3.49, 658),
        ("NVIDIA H20", 78, "h100", 3.58, 147),
        ("NVIDIA H800", 132, "h100", 3.0, 730),
        ("NVIDIA H200 NVL", 132, "h200", 4.3, 658),
        ("NVIDIA GH200 480GB", 132, "h200", 3.58, 730),
        (SLICE, 16, "h100", 0.364, 88.5),
    ],
)
def test_with_no_open_driver_the_data_sheet_counts(
    install, driver, kind, sms, family, terabytes, teraflops
):
    install(driver)
    card = backend.card_of(gpu(kind, sms))
    assert (card.name, card.sms) == (family, sms)
    assert card.bandwidth == pytest.approx(terabytes * 1e12, rel=0.01)
    rate = 2 * card.fmas * card.sms * card.clock
    assert rate == pytest.approx(teraflops * 1e12, rel=0.01)


@pytest.mark.parametrize(
    "kind, capability, sms, kib, name, teraflops",
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", 108, 163, "a100", 290),
        ("NVIDIA A10", "8.6", 72, 99, "a10", 94),
        ("NVIDIA GeForce RTX 3090", "8.6", 82, 99, "a10", 71),
        ("NVIDIA L4", "8.9", 58, 99, "l4", 67),
        ("NVIDIA L40S", "8.9", 142, 99, "l40s", 256),
        ("NVIDIA GeForce RTX 4090", "8.9", 128, 99, "rtx4090", 165),
        ("NVIDIA B200", "10.0", 148, 227, "b200", 1624),
        ("NVIDIA B300 SXM6 AC", "10.3", 148, 227, "b200", 1624),
        ("NVIDIA GeForce RTX 5090", "12.0", 170, 99, "rtx5090", 210),
    ],
)
def test_other_architectures_are_portable(kind, capability, sms, kib, name, teraflops):
    card = backend.card_of(gpu(kind, sms, kib * 1024, capability))
    assert (card.name, card.sms, card.shared_memory) == (name, sms, kib * 1024)
    assert card.architecture.name == f"sm_{capability.replace('.', '')}"
    assert card.architecture.is_portable and not card.is_timed
    assert 2 * card.fmas * card.sms * card.clock == pytest.approx(teraflops * 1e12, rel=0.01)


def test_a_portable_card_has_the_figures_that_the_driver_gives(install):
    install(Driver(("NVIDIA A100-PCIE-40GB", 1410, 1215, 5120)))
    card = backend.card_of(gpu("NVIDIA A100-PCIE-40GB", 108, 166912, "8.0"))
    assert card.peak_bandwidth == pytest.approx(1.555e12, rel=0.01)


def test_a_portable_target_on_a_hopper_keeps_its_ptx_and_its_shared_memory():
    card = cards.targeted("a10", backend.card_of(gpu(SXM, 132)))
    assert (card.architecture.ptx, card.architecture.name) == (80, "sm_90")
    assert (card.sms, card.shared_memory) == (132, 99 * 1024)


@pytest.mark.parametrize("target", [None, "h100", "h200"])
@pytest.mark.parametrize("kind, sms", [(PCIE, 114), (SLICE, 16)])
def test_a_persistent_kernel_fits_the_sms_that_there_are(target, kind, sms):
    module = jax.jit(jnp.matmul).lower(spec(8192, 256), spec(256, 8192)).compiler_ir()
    chosen = options.parse({"target": target, "simulate": True, "force": True, "strict": True})
    with backend.recording() as reports:
        backend.rewrite(chosen, Lowering(module, [], ["cpu"], gpu(kind, sms), False))
    (fusion,) = reports[0].fusions
    assert 0.9 * sms < LaunchConfig.of(fusion.bound.kernel).grid <= sms
    assert fusion.choice.card.name == (target or "h100")


def test_the_programs_own_device_counts(monkeypatch):
    devices, seen = jax.devices("cpu"), []
    monkeypatch.setattr(backend, "rewrite", lambda _, x: seen.append(x.device) or x.module)
    mesh = jax.sharding.Mesh(devices[2:], "x")
    with xla_ws.enabled():
        jax.jit(lambda x: x + 1)(jax.device_put(1.0, devices[1]))
        lowered = jax.jit(lambda x: x + 2, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(1.0)
        with jax.default_device(devices[3]):
            jax.jit(lambda x: x + 3)(1.0)
    assert seen == devices[1:4]
    assert jax_internals.device_of(lowered) == devices[2]


def test_the_tuner_does_not_time_for_one_kind_of_device_on_another(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu(SXM, 132)])
    obstacle = lambda x: backend.cannot_time(options.parse({}), backend.card_of(x), x)
    assert obstacle(gpu(SXM, 132)) is None
    assert PCIE in obstacle(gpu(PCIE, 114))


@pytest.mark.gpu
def test_the_real_driver_agrees_with_the_cards_figures(install):
    install(REAL_LIBRARY())
    device = jax.local_devices()[0]
    peaks, card = cuda_driver.peaks(device.device_kind), backend.card_of(device)
    assert card.bandwidth == pytest.approx(0.9 * peaks.bandwidth, rel=0.05)
    assert card.clock < peaks.clock < 2.1e9
    assert card.shared_memory == device.shared_memory_per_block_optin
    assert cuda_driver.major_version() >= 12


def test_slow_tensor_cores_count_in_the_estimates():
    def estimates(card):
        module = jax.jit(jnp.matmul).lower(spec(8192, 8192), spec(8192, 8192)).compiler_ir()
        report = ModuleRewriter(module, options.parse({"force": True}), card).preview()
        (fusion,) = report.to_dict()["fusions"]
        return fusion["estimated_seconds"], fusion["estimated_xla_seconds"]

    for seconds in estimates(backend.card_of(gpu("NVIDIA H20", 78))):
        assert 110e12 < 2 * 8192**3 / seconds < 148e12


def test_inspect_keeps_the_real_sm_count_under_a_target(monkeypatch):
    monkeypatch.setattr(jax_internals, "device_of", lambda _: gpu(PCIE, 114))
    report = xla_ws.inspect(jnp.matmul, spec(64, 64), spec(64, 64), target="h100", force=True)
    assert report.fusions[0].choice.card.sms == 114

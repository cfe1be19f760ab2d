import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from ocl_jax.methods import ER, OpenACL
from ocl_jax.models import ResNet, cpu_convolution, layers, sharding, winograd
from tests.support import key, lowered_for


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, atol=tolerance * np.abs(e).max())


@pytest.mark.parametrize(
    ("height", "width", "channels", "size", "stride"),
    [
        (8, 12, 32, 3, 1),
        (7, 5, 64, 3, 1),
        (6, 9, 20, 3, 1),  # XLA's, with Winograd's for the kernel's gradient.
        (67, 65, 32, 3, 1),  # In halves along each side.
        (2, 1, 16, 3, 1),
        (8, 7, 3, 3, 2),
        (5, 4, 3, 1, 2),
    ],
)
def test_cpu_convolution_and_its_gradients_equal_xlas(height, width, channels, size, stride):
    x, kernel = normal(height, width, 2, channels), normal(size, size, channels, 5)

    def with_gradients(convolve):
        y, pullback = jax.vjp(lambda x, k: convolve(x, k, stride), x, kernel)
        return y, pullback(normal(*y.shape))

    compare = jax.jit(with_gradients, static_argnums=0)
    assert_close(compare(cpu_convolution.convolve), compare(layers._convolve_with_xla))


@pytest.mark.parametrize(("height", "channels", "devices"), [(20, 20, 1), (16, 40, 1), (16, 20, 2)])
def test_a_large_batch_in_bands_gives_xlas_values_and_gradients(height, channels, devices):
    x, kernel = normal(height, 7, 90 * devices, channels), normal(3, 3, channels, 5)
    assert winograd.takes_bands(x[:, :, :90])

    def with_gradients(convolve):
        y, pullback = jax.vjp(lambda x, k: convolve(x, k, 1), x, kernel)
        return y, pullback(normal(*y.shape))

    compare = jax.jit(with_gradients, static_argnums=0)
    with jax.set_mesh(Mesh(jax.devices()[:devices], (sharding.AXIS,))):
        ours = compare(layers._convolve_on_cpu)
    assert_close(ours, compare(layers._convolve_with_xla))


@pytest.mark.parametrize("shape", [(8, 4, 2, 20), (8, 4, 2, 64), (16, 4, 160, 20)])
def test_cpu_convolution_has_second_derivatives(shape):
    x, channels = normal(*shape), shape[3]

    def second(convolve):
        first = jax.grad(lambda x, k: (convolve(x, k, 1) ** 2).sum())
        return jax.jit(jax.grad(lambda k: (first(x, k) ** 2).sum()))(normal(3, 3, channels, 2))

    assert_close(second(cpu_convolution.convolve), second(layers._convolve_with_xla))


@pytest.mark.parametrize("large_stem", [False, True])
def test_an_accelerators_program_gives_the_cpus_features(large_stem):
    model, images = ResNet(32, (1, 1), large_stem), normal(3, 17, 16, 3)
    mask = np.array([True, True, False])
    shapes = jax.eval_shape(lambda: model.init(key(), images, mask, False))
    variables = jax.tree.map(lambda x: normal(*x.shape), shapes)

    def features(variables):
        return model.apply(variables, images, mask, True, mutable=["batch_stats"])

    on_cpu, on_gpu = (lowered_for(platform, features, variables) for platform in ("cpu", "cuda"))
    assert "stablehlo.convolution" in on_gpu.mlir_module()
    assert "stablehlo.convolution" not in on_cpu.mlir_module()
    assert_close(on_gpu.call(variables), on_cpu.call(variables))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_bfloat16_narrows_the_activations_and_nothing_that_is_kept(platform):
    images, mask = normal(4, 8, 8, 3), np.ones(4, bool)
    shapes = jax.eval_shape(lambda: ResNet(4, (1,)).init(key(), images, mask, False))
    variables = jax.tree.map(lambda x: normal(*x.shape), shapes)

    def outputs(bfloat16):
        def loss(params):
            model, both = ResNet(4, (1,), bfloat16=bfloat16), variables | {"params": params}
            features, changed = model.apply(
                both, images, mask, True, mutable=True, capture_intermediates=True
            )
            block = changed["intermediates"]["stage0_block0"]["__call__"][0]
            return features.sum(), (block, (features, changed["batch_stats"]))

        gradient = jax.grad(loss, has_aux=True)
        return lowered_for(platform, gradient, variables["params"]).call(variables["params"])

    (grads, (block, kept)), (_, (_, exact)) = outputs(True), outputs(False)
    assert block.dtype == "bfloat16"
    assert {x.dtype.name for x in jax.tree.leaves((grads, kept))} == {"float32"}
    assert_close(kept, exact, 3e-2)


def test_batch_norm_uses_the_real_rows_and_stores_the_unbiased_variance():
    x, norm = normal(2, 3, 4, 5), layers.BatchNorm()
    mask = np.array([True, False, True, True])
    variables = norm.init(key(), x, mask, False)
    y, changed = norm.apply(variables, x, mask, True, mutable=["batch_stats"])
    real = x[:, :, mask].reshape(-1, 5)
    assert_close(y, (x - real.mean(0)) / np.sqrt(real.var(0) + 1e-5))
    expected = {"mean": 0.1 * real.mean(0), "var": 0.9 + 0.1 * real.var(0, ddof=1)}
    assert_close(changed["batch_stats"], expected)

    y, changed = norm.apply(variables, x, ~np.ones(4, bool), True, mutable=["batch_stats"])
    assert_close(y, x)  # Not magnified, which would overflow in a deep network.
    assert_close(changed["batch_stats"], variables["batch_stats"], 0)


@pytest.mark.parametrize(
    ("method", "size", "count"),
    [
        (OpenACL(num_classes=6, num_tasks=3, num_proxies=10), 32, 1_094_740),
        (OpenACL(num_classes=80, num_tasks=16), 32, 1_109_140),
        (OpenACL(num_classes=120, num_tasks=20, num_proxies=200), 64, 1_125_140),
        (ER(num_classes=80, num_tasks=16), 32, 1_106_020),
        # torchvision's ResNet-18 has 11,176,512 before its head.
        (ER(num_classes=1, num_tasks=1, backbone=ResNet(64, large_stem=True)), 224, 11_177_025),
    ],
)
def test_parameter_counts_match_table_7(method, size, count):
    state = jax.eval_shape(lambda: method.init(key(), (size, size, 3)))
    assert sum(x.size for x in jax.tree.leaves(state.params)) == count


@pytest.mark.parametrize(
    ("fields", "count"),
    [({"width": 64}, 11_168_832), ({"width": 64, "preactivation": True}, 11_166_016)],
)
def test_the_full_networks_have_their_published_sizes(fields, count):
    arguments = jax.random.key(0), np.zeros((1, 32, 32, 3)), np.ones(1, bool)
    shapes = jax.eval_shape(lambda: ResNet(**fields).init(*arguments, False))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == count


def test_standardisation_happens_inside_the_network():
    images, mask = np.random.default_rng(0).random((2, 4, 4, 3), np.float32), np.ones(2, bool)
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
    plain, standardising = ResNet(4, (1,)), ResNet(4, (1,), pixel_mean=mean, pixel_std=std)
    expected, variables = plain.init_with_output(
        jax.random.key(0), (images - mean) / std, mask, False
    )
    np.testing.assert_allclose(
        standardising.apply(variables, images, mask, False), expected, atol=1e-5
    )

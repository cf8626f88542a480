import pickle

import pytest
import torch

from compiling import ARCHITECTURES, assert_compiles
from fusefield.cuda.updates.loss import loss_launches
from fusefield.errors import ConfigError
from fusefield.loss import Loss, value_and_gradient
from fusefield.reference import loss as reference
from fusefield.specs.loss import LOSSES, parse_loss
from training_cases import RECORDED, relative_error

RECORDED_CASES = sorted(name.split("/")[1] for name in RECORDED if name.endswith("/value"))


def spec_of(otype):
    return parse_loss({"otype": otype})


def random_inputs(*shape, otype="L2"):
    """Prediction, target and pdf. Two of the losses need a positive prediction."""
    generator = torch.Generator().manual_seed(1)
    prediction, target, pdf = torch.rand(3, *shape, generator=generator)
    if otype in ("CrossEntropy", "Variance"):
        return 0.05 + 0.4 * prediction, target, pdf + 0.5
    return prediction - 0.5, target - 0.5, pdf + 0.5


def assert_matches_recording(case, device):
    otype, _, with_pdf = case.partition("+")
    prediction, target, pdf = (
        RECORDED[f"loss/{name}"].to(device) for name in ("prediction", "target", "pdf")
    )
    value, gradient = value_and_gradient(
        spec_of(otype), prediction, target, pdf if with_pdf else None
    )
    assert relative_error(value, RECORDED[f"loss/{case}/value"]) < 1e-6
    assert relative_error(gradient, RECORDED[f"loss/{case}/grad"]) < 5e-4


def assert_matches_reference(otype, device, prediction, target, pdf):
    spec = spec_of(otype)
    value, gradient = value_and_gradient(spec, *(t.to(device) for t in (prediction, target, pdf)))
    exact_value, exact_gradient = reference.value_and_gradient(
        spec, prediction.double(), target, pdf
    )
    torch.testing.assert_close(value.cpu(), exact_value.float(), rtol=2e-6, atol=0)
    torch.testing.assert_close(gradient.cpu(), exact_gradient.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_reference_matches_recording(case):
    assert_matches_recording(case, "cpu")


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_kernel_matches_recording(any_gpu, case):
    assert_matches_recording(case, any_gpu.device)


@pytest.mark.parametrize("otype", LOSSES)
def test_kernel_matches_reference(any_gpu, otype):
    for shape in [(1, 3), (127, 5), (129, 6), (2, 100, 7)]:
        prediction, target, pdf = random_inputs(*shape, otype=otype)
        assert_matches_reference(otype, any_gpu.device, prediction.half(), target, pdf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_kernel_takes_any_precision_and_strides(any_gpu, dtype):
    prediction, target, pdf = (tensor.T for tensor in random_inputs(3, 100_003))
    assert_matches_reference("RelativeL2", any_gpu.device, prediction.to(dtype), target.half(), pdf)


def test_sum_is_repeatable(any_gpu):
    inputs = [tensor.to(any_gpu.device) for tensor in random_inputs(20_000, 3)]
    assert len({float(Loss({})(*inputs)) for _ in range(4)}) == 1


def test_empty_batch_has_no_loss(any_gpu):
    prediction = torch.zeros(0, 3, device=any_gpu.device, requires_grad=True)
    loss = Loss({})(prediction, prediction.detach())
    loss.backward()
    assert loss == 0
    assert prediction.grad.shape == (0, 3)


@pytest.mark.parametrize("otype", ["L2", "L1", "Mape", "Huber"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_overflow_reaches_the_gradient(any_gpu, otype, dtype):
    prediction = torch.tensor([[torch.inf, torch.nan, 1]], dtype=dtype, device=any_gpu.device)
    _, gradient = value_and_gradient(spec_of(otype), prediction, torch.zeros_like(prediction))
    assert gradient.isfinite().tolist() == [[False, False, True]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_sign_of_zero_is_positive(any_gpu, dtype):
    ones = torch.ones(1, 2, dtype=dtype, device=any_gpu.device)
    assert value_and_gradient(spec_of("L1"), ones, ones)[1].tolist() == [[0.5, 0.5]]


def test_loss_scale_comes_before_rounding_to_half(any_gpu):
    prediction = torch.zeros(1000, 1, dtype=torch.half, device=any_gpu.device, requires_grad=True)
    loss = Loss({"otype": "L2"})(prediction, torch.full((1000, 1), 1e-6, device=any_gpu.device))
    assert (loss.dtype, loss.shape) == (torch.float32, ())
    (loss * 2**16).backward()
    torch.testing.assert_close(
        prediction.grad, torch.full_like(prediction, -2e-9 * 2**16), rtol=1e-3, atol=0
    )


def test_huber_is_torchs_scaled_to_match_l2_near_zero():
    prediction, target, _ = random_inputs(200, 3)
    expected = 2 * torch.nn.functional.huber_loss(prediction, target, delta=0.1)
    torch.testing.assert_close(Loss({"otype": "Huber"})(prediction, target), expected)


def test_luminance_adds_the_second_three_of_six_outputs():
    prediction = torch.tensor([[1.0, 2, 3, 4, 5, 6, 7]])
    luminance = 0.299 * 5 + 0.587 * 7 + 0.114 * 9
    loss = Loss({"otype": "RelativeL2Luminance"})(prediction, prediction - 1)
    assert float(loss) == pytest.approx(1 / (luminance**2 + 0.01))


@pytest.mark.parametrize("otype", LOSSES)
def test_gradient_is_the_derivative_of_the_value(otype):
    prediction, target, pdf = (t.double() for t in random_inputs(50, 6, otype=otype))
    prediction.requires_grad_()
    value, gradient = reference.value_and_gradient(spec_of(otype), prediction, target, pdf)
    torch.testing.assert_close(gradient, torch.autograd.grad(value, prediction)[0])


def test_second_derivatives_and_those_of_target_and_pdf(any_gpu):
    def by_hand(prediction, target, pdf):
        return ((prediction - target) ** 2 / (prediction.detach() ** 2 + 0.01) / pdf).mean()

    def derivatives(loss_fn, n_variables):
        inputs = [tensor.to(any_gpu.device) for tensor in random_inputs(20, 3)]
        variables = [tensor.requires_grad_() for tensor in inputs[:n_variables]]
        first = torch.autograd.grad(loss_fn(*inputs) ** 2, variables, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), variables)

    for n_variables in (1, 3):
        expected = derivatives(by_hand, n_variables)
        torch.testing.assert_close(derivatives(Loss({}), n_variables), expected, rtol=1e-4, atol=0)


def test_pickled_loss_keeps_its_type():
    assert pickle.loads(pickle.dumps(Loss({"otype": "SMAPE"}))).spec.otype == "Smape"


ROWS = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((ROWS, ROWS[:, :1]), ValueError, r"target has shape \(4, 1\).*\(4, 3\)"),
        ((ROWS, ROWS, ROWS[:, 0]), ValueError, r"pdf has shape \(4,\)"),
        ((ROWS, ROWS.to("meta")), ValueError, "target is on meta"),
        ((ROWS, ROWS.numpy()), TypeError, "target is a ndarray"),
        ((ROWS.int(), ROWS), TypeError, "prediction is torch.int32"),
        ((ROWS[0, 0], ROWS[0, 0]), ValueError, "no dimensions"),
        ((ROWS[:, :2], ROWS[:, :2]), ConfigError, "loss.otype.*at least 3 outputs.*got 2"),
    ],
)
def test_bad_input_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        Loss({"otype": "RelativeL2Luminance"})(*inputs)


def test_bad_configuration_is_named():
    with pytest.raises(ConfigError, match="loss.otype is 'L3'.*RelativeL2"):
        Loss({"otype": "L3"})
    with pytest.raises(ConfigError, match="loss is 'L2'.*object"):
        Loss("L2")
    with pytest.warns(UserWarning, match="loss.type is unknown.*'otype'"):
        assert Loss({"type": "L1"}).spec.otype == "RelativeL2"


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_compile(arch):
    """The losses have no code that depends on the architecture, so these share them out."""
    turn = ARCHITECTURES.index(arch)
    dtype = (torch.float16, torch.float32)[turn % 2]
    specs = map(spec_of, LOSSES[turn :: len(ARCHITECTURES)])
    launches = [launch for spec in specs for launch in loss_launches(spec, dtype, n_blocks=8)]
    assert_compiles(lambda limits: launches, arch)

"""The radiance field: its extremes, its captured steps, and its frames in one kernel."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import fusefield
from capture_cases import FOCAL_LENGTH, pose_of
from compiling import ARCHITECTURES, assert_compiles
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.rays import frames
from fusefield.radiance import Cameras, RadianceField
from fusefield.radiance.clearance import cells_between
from fusefield.resources import DATA_DIR
from training_cases import no_waiting


def fan(height, width, spread=0.6):
    """Rays from one point towards the scene."""
    grid = torch.meshgrid(
        *(torch.linspace(-spread, spread, n) for n in (height, width)), indexing="ij"
    )
    directions = normalize(torch.stack([*grid, torch.ones(height, width)], dim=-1), dim=-1)
    return torch.tensor([0.3, -0.2, -2.9]).double().expand_as(directions), directions


def lumpy_field(device, kind=RadianceField, **sections):
    """Its density, colours and occupancy vary from place to place."""
    torch.manual_seed(0)
    config = fusefield.load_config(DATA_DIR / "config_radiance.json")
    config["encoding"] |= {"log2_hashmap_size": 10, "n_levels": 3, "base_resolution": 4}
    config["encoding"]["max_resolution"] = 20
    config["scene"] = {"steps_across": 48, "occupancy_resolution": 20}
    config |= {name: config[name] | changes for name, changes in sections.items()}
    with torch.device("cpu"):
        field = kind(config)
        tables = field.geometry.params.data[field.geometry._spec.n_network_params :]
        tables.uniform_(-1, 1)
        field.geometry.params.data *= 2.5
        n_levels, n = field.grid.binaries.shape[:2]
        lumps = torch.rand(n_levels, 1, 3, 3, 3) < 0.5
        lumps = torch.nn.functional.interpolate(lumps.float(), n)[:, 0].bool()
        field.grid.binaries = lumps & (torch.rand(lumps.shape) < 0.7)
    for part in (field.geometry, field.directions, field.colour):
        part.dtype = torch.float16 if device.type == "cpu" else None
    return field.to(device), config


@pytest.mark.parametrize("case", ["misses", "no rays", "empty grid", "huge density"])
def test_extremes_give_finite_results_and_gradients(case):
    config = fusefield.load_config(DATA_DIR / "config_radiance.json")
    config["encoding"]["log2_hashmap_size"] = 8
    field = RadianceField(config | {"scene": {"steps_across": 16, "occupancy_resolution": 4}}).cpu()
    if case == "huge density":
        field.geometry.params.data.fill_(1)
    if case != "empty grid":
        field.prepare_step(0)
    directions = torch.eye(3)[: 0 if case == "no rays" else 3]
    origins = directions * (9 if case == "misses" else -9)
    loss = field.loss(origins, directions, torch.ones(len(origins), 4))
    gradients = torch.autograd.grad(loss, [field.geometry.params, field.colour.params])
    results = field(origins, directions)
    assert all(each.isfinite().all() for each in (loss, *gradients, *results))
    assert (results[1] == (case == "huge density")).all()


def test_a_gpu_gives_the_results_of_the_reference(any_gpu, monkeypatch):
    def results(device):
        config = fusefield.load_config(DATA_DIR / "config_radiance.json")
        config["encoding"] |= {"log2_hashmap_size": 8, "n_levels": 2}
        scene = {"steps_across": 8, "occupancy_resolution": 2, "aabb_scale": 2}
        field = RadianceField(config | {"scene": scene}).to(device)
        field.grid.binaries.fill_(True)
        shown = torch.cat(field(*(each.to(device) for each in fan(2, 3, 0.2))), dim=-1)
        return shown.cpu(), torch.autograd.grad(shown.sum(), field.colour.params)[0].cpu()

    found = results(any_gpu.device)
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    assert found[0][..., 3].min() > 0.1
    assert_close(found, results("cpu"), rtol=0.02, atol=2e-3)


FIELDS = {
    "bounded": {},
    "unbounded": {"scene": {"aabb_scale": 4, "backdrop": [0.2, 0.9, 0.4], "near": 0.3}},
    "other shapes": {
        "scene": {"high_dynamic_range": True, "occupancy_resolution": 36},
        "encoding": {"n_features_per_level": 1, "interpolation": "Smoothstep"},
        "network": {"n_neurons": 32, "n_hidden_layers": 2, "bias": True, "activation": "Softplus"},
        "dir_encoding": {"degree": 3},
        "rgb_network": {"n_neurons": 16, "n_hidden_layers": 1, "bias": True},
    },
}


@pytest.fixture
def rendered(monkeypatch):
    calls, render = [], frames.render
    monkeypatch.setattr(frames, "render", lambda *given: calls.append(given) or render(*given))
    return calls


@pytest.mark.parametrize("sections", FIELDS.values(), ids=list(FIELDS))
def test_the_frame_kernels_render_as_the_parts_do(gpu, rendered, sections):
    field, _ = lumpy_field(gpu.device, **sections)
    rays = [each.to(gpu.device) for each in (fan(7, 13) if gpu.emulated else fan(203, 117))]
    rays[1][0, 0], rays[1][3, 5] = torch.nan, torch.tensor([0, 0, 1])
    with torch.no_grad():
        found = torch.cat(field(*rays), dim=-1)
        assert torch.equal(found[2], torch.cat(field(*(each[2] for each in rays)), dim=-1))
    expected = torch.cat(field(*rays), dim=-1).detach()
    assert len(rendered) == 2 and expected[..., 3].std() > 0.05
    is_seen = expected[..., 3:4] > 0.05
    errors = (found - expected).abs() * torch.cat([is_seen.expand(-1, -1, 4) | True, is_seen], -1)
    # A step whose middle is on a cell's wall may fall to either side.
    assert found.isfinite().all() and (errors.amax(-1) > 0.02).float().mean() < 2e-3
    assert errors.mean() < 1e-3


def test_changed_fields_do_not_go_through_the_frame_kernels(any_gpu, rendered):
    class Empty(RadianceField):
        def _at(self, samples):
            densities, features = super()._at(samples)
            return 0 * densities, features

    hooked = lumpy_field(any_gpu.device)[0]
    hooked.geometry.register_forward_hook(lambda module, inputs, outputs: outputs - 999)
    for field in (lumpy_field(any_gpu.device, Empty)[0], hooked):
        with torch.no_grad():
            assert not field(*(each.to(any_gpu.device) for each in fan(2, 2, 0.1)))[1].any()
    assert not rendered


@pytest.mark.parametrize("name", ["network", "rgb_network"])
def test_skip_connections_do_not_go_through_the_frame_kernels(name):
    def can_render(**keys):
        field, _ = lumpy_field(torch.device("cpu"), **{name: {"n_hidden_layers": 2, **keys}})
        specs = [part._spec for part in (field.geometry, field.directions, field.colour)]
        described = frames.Field(*specs, 128, 3, 1 / 512, 1 / 256, 0.05, False, 15, 1e-3)
        return frames.can_render(described, limits_of(90, 132))

    assert can_render() and not can_render(skip_connections=[1])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_frame_kernels_compile(arch):
    field, _ = lumpy_field(torch.device("cpu"), encoding={"n_levels": 8})
    specs = [part._spec for part in (field.geometry, field.directions, field.colour)]
    described = frames.Field(*specs, 128, 3, 1 / 512, 1 / 256, 0.05, False, 15, 1e-3)
    assert_compiles(lambda limits: frames.launches(described, limits), arch)


def test_only_the_space_between_cameras_that_face_each_other_is_cleared():
    def cleared_at(views, points):
        field, _ = lumpy_field(torch.device("cpu"), scene={"aabb_scale": 4, "side": 3})
        poses = torch.stack([torch.tensor(pose_of(view))[:3] for view in views])
        lens = torch.tensor([9 * FOCAL_LENGTH] * 2 + [4.5] * 2), torch.tensor([9, 9])
        others = *lens, torch.zeros(6), torch.tensor(False)
        field.clear_between(
            Cameras(poses, *(each.expand(len(views), *each.shape) for each in others))
        )
        x, y, z = ((points / 12 + 0.5) * 20).long().unbind(1)
        return (field.grid.occs.view(3, 20, 20, 20)[2, x, y, z] < 0).float().mean()

    places = torch.stack([torch.tensor(pose_of(view))[:3, 3] for view in range(64)])
    assert cleared_at(range(56), places[56:]) > 0.7
    assert cleared_at(range(56), 0.6 * places[:56]) == cleared_at(range(56), 0.1 * places) == 0
    assert cleared_at([view for view in range(64) if places[view, 0] > 2], places) == 0


def test_the_floor_and_walls_around_a_sparse_ring_of_cameras_are_not_cleared():
    poses = torch.stack([torch.tensor(pose_of(view))[:3] for view in range(24)])
    poses[:, 2, 3] = 0
    poses[:, :, 2] = normalize(poses[:, :, 3])
    lenses = (
        torch.full((24, 4), 20.0),
        torch.full((24, 2), 9),
        torch.zeros(24, 6),
        torch.zeros(24) > 0,
    )
    places = (4 / 3 * poses[:, :, 2]).float()
    _, x, y, z = cells_between(Cameras(poses, *lenses), places, 3, 32)[2:].nonzero().unbind(1)
    assert len(x) and (z - 15.5).abs().max() < 2 and torch.hypot(x - 15.5, y - 15.5).max() < 13


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_cast_field_trains_and_a_validation_changes_nothing(dtype):
    field = lumpy_field(torch.device("cpu"), **FIELDS["unbounded"])[0].to(dtype)
    batch = *(each.flatten(0, 1) for each in fan(3, 3)), torch.ones(9, 4)
    before = field.samples_per_ray.clone()
    with torch.no_grad():
        assert field.loss(*batch).isfinite() and field.samples_per_ray == before
    field.loss(*batch).backward()
    assert field.geometry.params.grad.any() and field.samples_per_ray != before


def test_rays_get_gradients():
    field, _ = lumpy_field(torch.device("cpu"))
    rays = [each.clone().requires_grad_() for each in fan(3, 3, 0.1)]
    assert all(each.any() for each in torch.autograd.grad(field(*rays)[0].sum(), rays))


@pytest.mark.filterwarnings("error:.*not captured")
@pytest.mark.parametrize("name", ["bounded", "unbounded"])
def test_captured_steps_are_the_uncaptured_ones_and_never_wait(own_gpu, name):
    rays = [each.flatten(0, 1).to(own_gpu.device) for each in fan(40, 50)]
    rgba, runs = torch.cat([rays[1].abs(), torch.ones_like(rays[1][:, :1])], dim=1), []
    for capture in (False, None):
        field, config = lumpy_field(own_gpu.device, **FIELDS[name])
        trainer = fusefield.Trainer(field, RadianceField.loss, config["optimizer"], capture=capture)
        losses = []
        for step in range(40):
            field.prepare_step(step)
            losses.append(trainer.step(*rays, rgba))
        with no_waiting():
            losses.append(trainer.step(*rays, rgba))
        runs.append((torch.stack(losses), field.geometry.params))
    assert trainer.is_captured and losses[-1] < losses[0] / 2
    assert_close(*runs, rtol=0, atol=0)

"""A training BatchNorm takes its statistics from the convolution before it."""

import copy

import pytest
from compiling import compiled, nn, torch
from libraries import each_device

import haloconv.torch

pytestmark = pytest.mark.usefixtures("compiled_inference")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16, momentum=0.3), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16, affine=False))
        self.changed, self.late = nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8, track_running_stats=False)

    def forward(self, x):
        x = self.first(x)
        x = self.second(x) + x
        return self.late(self.changed(x).relu_()).sin().mean((2, 3))


def step(function, model, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        result = function(x)
        trained = (each for each in model.parameters() if each.requires_grad)
        return [result, *torch.autograd.grad(result.square().sum(), [x, *trained]), *model.buffers()]


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_values_gradients_and_running_statistics(device, dynamic):
    eager = Block().to(device)
    model = copy.deepcopy(eager)
    run = compiled(model, inductor=True, dynamic=dynamic)
    for batch, size in [(4, 19), (5, 22)][: 1 + dynamic]:
        x = torch.randn(batch, 3, size, size + 2, device=device) + 3
        torch.testing.assert_close(step(run, model, x), step(eager, eager, x), rtol=2e-4, atol=2e-4)


class Reused(nn.Module):
    """One norm serves twice, another's statistics are read, and the third's input is changed after it."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(4))
        self.twice, self.read, self.last = (nn.BatchNorm2d(8, momentum=0.5) for _ in range(3))

    def forward(self, x):
        x = self.twice(self.convs[1](self.twice(self.convs[0](x))))
        x = self.convs[3](self.read(self.convs[2](x)) + self.read.running_var[:, None, None])
        with torch.no_grad():
            normalised = self.last(x)
        return (normalised * x.relu_()).mean((2, 3))


@each_device
def test_norms_and_results_that_are_used_again(device):
    eager = Reused().to(device)
    model, x = copy.deepcopy(eager), torch.randn(3, 6, 5, 8, device=device).movedim(-1, 1)
    for each in model, eager:
        each.last.requires_grad_(False)
    torch.testing.assert_close(
        step(compiled(model, inductor=True), model, x), step(eager, eager, x), rtol=2e-4, atol=2e-4
    )


@pytest.mark.parametrize(("model", "channels", "gathers"), [(Block, 3, [1, 1, 0]), (Reused, 8, [0, 0, 0, 1])])
def test_it_is_left_alone_where_the_result_is_changed_first_or_the_statistics_are_shared(model, channels, gathers):
    with torch.enable_grad():
        rows = haloconv.torch.explain(model(), torch.randn(2, 9, 9, channels).movedim(-1, 1)).rows
    assert [row.absorbed for row in rows] == ["batch_norm's statistics" * each for each in gathers]

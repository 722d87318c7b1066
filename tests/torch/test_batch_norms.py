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
        return [result, *torch.autograd.grad(result.square().sum(), [x, *model.parameters()]), *model.buffers()]


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_values_gradients_and_running_statistics(device, dynamic):
    eager = Block().to(device)
    model = copy.deepcopy(eager)
    run = compiled(model, inductor=True, dynamic=dynamic)
    for batch, size in [(4, 19), (5, 22)][: 1 + dynamic]:
        x = torch.randn(batch, 3, size, size + 2, device=device) + 3
        torch.testing.assert_close(step(run, model, x), step(eager, eager, x), rtol=2e-4, atol=2e-4)


def test_it_is_left_alone_where_the_result_is_changed_first():
    with torch.enable_grad():
        rows = haloconv.torch.explain(Block(), torch.randn(2, 3, 9, 9)).rows
    assert [row.absorbed for row in rows] == ["batch_norm's statistics"] * 2 + [""]

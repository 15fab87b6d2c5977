"""Train a U-Net to segment discs and squares, and export it: python examples/unet.py unet.onnx"""

import sys

import scratchnet as sn
from scratchnet import nn, optim
from scratchnet.export import Free, export


def draw_batch(batch_size, side=32):
    """Return images [N, side, side, 3] and masks [N, side, side]: 1 on a disc, 2 on a square."""
    centers = 6 + (side - 12) * sn.rand(2, 2, batch_size, 1, 1)  # x and y of each shape
    pixels = sn.arange(side).float()
    x, y = (pixels - centers[0]).abs(), (pixels[:, None] - centers[1]).abs()
    masks = sn.where(sn.maximum(x[1], y[1]) < 3, 2, (x[0] ** 2 + y[0] ** 2 < 49).long())
    colors = 0.5 + sn.rand(batch_size, 1, 1, 3)  # both shapes have the same color
    return (masks > 0)[..., None] * colors + 0.2 * sn.randn(batch_size, side, side, 3), masks


def create_block(in_channels, out_channels):
    first, second = nn.ConvNorm(in_channels, out_channels), nn.ConvNorm(out_channels, out_channels)
    return nn.Sequential(first, second)  # each is a 3×3 convolution, batch norm and ReLU


class UNet(nn.Module):
    def __init__(self, num_classes, widths=(8, 16)):
        super().__init__()
        self.encoder = nn.ModuleList(map(create_block, (3, *widths), widths))
        self.pool, self.middle = nn.MaxPool2d(2), create_block(widths[-1], 2 * widths[-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in widths[::-1])
        self.decoder = nn.ModuleList(create_block(2 * n, n) for n in widths[::-1])
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, x):
        skips = []
        for block in self.encoder:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for up, block in zip(self.up, self.decoder, strict=True):
            x = block(sn.cat([up(x), skips.pop()], dim=-1))
        return self.head(x)  # logits [N, H, W, num_classes]


sn.manual_seed(0)
model, criterion = UNet(num_classes=3), nn.CrossEntropyLoss(weight=sn.tensor([1.0, 3.0, 9.0]))
optimizer, schedule = optim.Adam(model.parameters()), optim.WarmCosine(peak=0.02)
for step in range(80):
    optimizer.set_lr(schedule.get_lr(step, 80))
    images, masks = draw_batch(8)
    optimizer.zero_grad()
    criterion(model(images), masks).backward()
    optimizer.step()

images, masks = draw_batch(64)
with sn.no_grad():
    is_correct = model.eval()(images).argmax(-1) == masks
print(f"accuracy on the shapes' pixels: {is_correct[masks > 0].float().mean().item():.3f}")
export(model, (Free("height", 4), Free("width", 4), 3), sys.argv[1])

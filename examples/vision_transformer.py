"""Train a vision transformer, and export it: python examples/vision_transformer.py vit.onnx"""

import sys

import scratchnet as sn
from scratchnet import nn, optim
from scratchnet.export import export


def draw_batch(batch_size, side=24):
    """Return images of a red and a green disc, and whether green is left, right, above or below."""
    labels = sn.randint(4, (batch_size,))
    offsets = sn.tensor([[-5.0, 0.0], [5.0, 0.0], [0.0, -5.0], [0.0, 5.0]])[labels]
    middle = 6 + (side - 12) * sn.rand(batch_size, 2)
    x, y = sn.stack([middle - offsets, middle + offsets], dim=-1)[:, None, None].unbind(3)
    pixels = sn.arange(side).float()[:, None]
    discs = (pixels - x) ** 2 + (pixels[:, None] - y) ** 2 < 12  # [N, side, side, 2]
    images = discs.float() @ sn.eye(2, 3)  # the first is red, and the second green
    return images + 0.1 * sn.randn_like(images), labels


class VisionTransformer(nn.Module):
    def __init__(self, num_classes, side=24, patch_size=6, width=32, depth=2, head_count=2):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(sn.zeros(1, 1, width))
        self.positions = nn.Parameter(0.3 * sn.randn(1, 1 + (side // patch_size) ** 2, width))
        layer = nn.TransformerEncoderLayer(
            width, head_count, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, depth, norm=nn.LayerNorm(width))
        self.head = nn.Linear(width, num_classes)

    def forward(self, images):
        tokens = self.patches(images).flatten(1, 2)  # [N, patches, width], as channels are last
        tokens = sn.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


sn.manual_seed(0)
model, criterion = VisionTransformer(num_classes=4), nn.CrossEntropyLoss()
optimizer, schedule = optim.AdamW(model.parameters()), optim.WarmCosine(peak=0.01)
for step in range(150):
    optimizer.set_lr(schedule.get_lr(step, 150))
    images, labels = draw_batch(32)
    optimizer.zero_grad()
    criterion(model(images), labels).backward()
    optimizer.step()

images, labels = draw_batch(256)
with sn.no_grad():
    is_correct = model.eval()(images).argmax(-1) == labels
print(f"accuracy: {is_correct.float().mean().item():.3f}")
export(model, (24, 24, 3), sys.argv[1])

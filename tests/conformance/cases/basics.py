from tests.conformance.case import Case, floats, images, integers

CASES = [
    Case("(x * y).tanh() + 1", x=floats(3, 4), y=floats(4)),
    Case("x > 0, x.sum(1)", x=floats(3, 4)),
    Case("layer(x)", layer="nn.Linear(4, 5)", x=floats(2, 3, 4)),
    Case("layer(x)", layer="nn.Conv2d(3, 4, 3, padding=1)", x=images(2, 5, 6, 3)),
    Case(
        "F.cross_entropy(x, labels)",
        x=floats(3, 4),
        labels=integers(3, high=4),
        not_exportable="a loss is only for training",
    ),
]

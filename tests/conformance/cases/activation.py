"""Cases for the activations."""

from tests.conformance.case import Case, constant, floats, images

WIDE = floats(3, 8, low=-7, high=7)
FUNCTIONS = [
    "celu(x, 0.5)", "elu(x, 0.5)", "gelu(x)", "gelu(x, approximate='tanh')", "glu(x)",
    "glu(x.T, 0)", "hardsigmoid(x)", "hardswish(x)", "hardtanh(x, -2, 3)", "leaky_relu(x)",
    "leaky_relu(x, -1.5)", "log_softmax(x, 0)", "logsigmoid(x)", "mish(x)", "relu(x)", "relu6(x)",
    "relu(x + 1, inplace=True)", "selu(x)", "sigmoid(x)", "silu(x)", "softmax(x, -1)",
    "softmax(x, dim=0)", "softplus(x)", "softplus(x, 2, 1)", "softsign(x)", "tanh(x)",
]  # fmt: skip
LAYERS = [
    "CELU(2.0)", "ELU(2.0)", "GELU()", "GELU('tanh')", "GLU()", "Hardsigmoid()", "Hardswish()",
    "Hardtanh()", "Hardtanh(-3, 2)", "LeakyReLU(0.2)", "LogSigmoid()", "LogSoftmax(1)", "Mish()",
    "PReLU(init=0.5)", "ReLU()", "ReLU6()", "SELU()", "SiLU()", "Sigmoid()", "Softmax(dim=0)",
    "Softplus(0.5, 2)", "Softsign()", "Tanh()",
]  # fmt: skip

CASES = [
    *(Case(f"F.{call}", x=WIDE) for call in FUNCTIONS),
    *(Case("layer(x)", layer=f"nn.{layer}", x=WIDE) for layer in LAYERS),
    Case("layer(x * 2)", layer="nn.ReLU(inplace=True)", x=WIDE),
    Case("layer(x)", layer="nn.PReLU(3)", x=images(2, 2, 4, 3)),
    Case("F.prelu(x, w)", x=images(2, 4, 3), w=floats(3)),
    Case("F.softplus(x), F.elu(x), F.softmax(x, 0)", x=constant([-200.0, 0.0, 200.0])),
]

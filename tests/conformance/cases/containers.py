from tests.conformance.case import Case, floats

CASES = [
    Case(
        "layer[::-1](layer(x))",
        layer="nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))",
        x=floats(2, 3),
    ),
    Case(
        "layer[1](layer[0](x))",
        layer="nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)])",
        x=floats(2, 3),
    ),
    Case("layer['a'](x)", layer="nn.ModuleDict({'a': nn.Linear(3, 4)})", x=floats(2, 3)),
    Case("x * layer[0]", layer="nn.ParameterList([nn.Parameter(torch.ones(3))])", x=floats(2, 3)),
    Case("x * layer['a']", layer="nn.ParameterDict({'a': torch.ones(3)})", x=floats(2, 3)),
    Case(
        "x * layer.scale",
        layer="(m := nn.Module(), setattr(m, 'scale', nn.Parameter(torch.ones(3))))[0]",
        x=floats(2, 3),
    ),
    Case(
        "x * layer.scale",
        layer="(m := nn.Module(), setattr(m, 'scale', nn.Buffer(torch.arange(3.0))))[0]",
        x=floats(2, 3),
    ),
]

"""Tensor's methods, and the functions of the top-level package."""

import math

from tests.conformance.case import Case, booleans, constant, floats, integers

X, Y, CUBE = floats(3, 4), floats(4), floats(2, 3, 4)
POSITIVE, UNIT = floats(3, 4, low=0.5, high=3), floats(3, 4, low=-0.9, high=0.9)
MASK, INTEGERS = booleans(3, 4), integers(3, 4, low=-9, high=9)
TIES = constant([[1.0, 3, 3, 0], [2, 2, 2, 2], [0, -1, 5, -1]])
SPECIAL = constant([1.0, 2, math.inf, -math.inf, 0])
DATA_DEPENDENT = {
    "not_exportable": "the shape depends on the values",
    "not_capturable": "the shape depends on the values",
}
READS_VALUES = {"not_exportable": "it reads the values", "not_capturable": "it reads the values"}
UPLOADS = {"not_capturable": "it uploads Python's numbers"}
WITH_NAN = "(z := x.masked_fill(x == 2, torch.nan))"
ON_DEVICE = "device=x.device"

SHAPE = [
    Case("x.view(x.size(0), -1), x.reshape((4, 6)), torch.reshape(x, shape=[-1])", x=CUBE),
    Case("x.view_as(y), y.reshape_as(x)", x=X, y=floats(2, 6)),
    Case("x * x.numel() + x.dim() + x.ndimension() + x.size()[-1] + x.is_floating_point()", x=X),
    Case("x.flatten(), x.flatten(1), torch.flatten(x, 0, -2), x.sum().flatten()", x=CUBE),
    Case("x.unflatten(-1, (2, -1)), torch.unflatten(x, 0, (1, 2))", x=CUBE),
    Case("x.squeeze(), x.squeeze(0), x.squeeze(1), torch.squeeze(x, (0, -1))", x=floats(1, 3, 1)),
    Case("x.unsqueeze(0), x.unsqueeze(-1), torch.unsqueeze(x, 1)", x=X),
    Case("x.transpose(0, -1), x.mT, x.swapaxes(1, 1), torch.permute(x, dims=(1, 2, 0))", x=CUBE),
    Case("x.t(), x[0].t(), x.T.contiguous().view(-1), x.contiguous(), x.clone()", x=X),
    Case("x.movedim(0, -1), torch.movedim(x, (0, 2), (1, 0))", x=CUBE),
    Case("x.expand(2, -1, 5), x.expand_as(y), x.broadcast_to((3, 2))", x=floats(3, 1), y=X),
    Case("torch.broadcast_tensors(x, y)", x=floats(3, 1), y=Y),
    Case("x.repeat(2, 3), x.repeat((2, 1, 1)), x.tile(2), torch.tile(x, (2, 1))", x=X),
    Case("x.repeat_interleave(2), torch.repeat_interleave(x, 3, dim=0)", x=X),
    Case("x.repeat_interleave(n, 0)", x=X, n=constant([2, 0, 1]), **DATA_DEPENDENT),
    Case("(*x.split(2), *x.split([1, 3], dim=1), *torch.split(x, 3, -1))", x=X),
    Case("(*x.chunk(2), *x.chunk(3, dim=1), *x.unbind(1), *x)", x=X),
    Case("x.narrow(1, -3, 2), x.select(1, -1), x.unfold(1, 2, 2), x.unfold(0, 2, 1)", x=X),
    Case("torch.cat([x, y[None]]), torch.concat((x, x), dim=-1), torch.concatenate([x])", x=X, y=Y),
    Case(f"torch.cat([torch.zeros(0, {ON_DEVICE}), x])", x=X),
    Case("torch.stack([x, y]), torch.stack((x, y), dim=-1)", x=X, y=X),
    Case("torch.hstack([x, x]), torch.hstack([y, y]), torch.vstack([x, y])", x=X, y=Y),
    Case("x.flip(0), x.flip(0, 2), torch.flip(x, dims=[-1])", x=CUBE),
    Case("[x.rot90(k, (1, 2)) for k in range(-1, 3)]", x=CUBE),
    Case("x.roll(1), x.roll(0, 0), x.roll(-9, 2), torch.roll(x, (1, -1), dims=(1, 2))", x=CUBE),
    Case("x.diff(), torch.diff(x, 2, dim=0)", x=X),
    Case("torch.meshgrid(x, y, indexing='ij')", x=floats(3), y=Y),
    Case("torch.meshgrid([x, y, x], indexing='xy')", x=floats(3), y=Y),
]

CREATION = [
    Case(f"torch.zeros(2, 3, {ON_DEVICE}), torch.ones(size=(2,), {ON_DEVICE})", x=X),
    Case(f"[torch.full((2, 1), value, {ON_DEVICE}) for value in (2, 2.5, True)]", x=X),
    Case("torch.zeros_like(n), torch.ones_like(n, dtype=torch.bool)", n=INTEGERS),
    Case("x + torch.full_like(x, 3), x * torch.ones_like(x)", x=X),
    Case(
        "n.new_zeros(2), n.new_ones(size=(2, 1)), n.new_full((3,), 7, dtype=torch.float)",
        n=INTEGERS,
    ),
    Case(
        f"torch.empty(2, {ON_DEVICE}).zero_(), x.new_empty(3).zero_()",
        x=X,
    ),
    Case("(n * torch.is_tensor(n) + n.element_size() + n.T.is_contiguous()).half()", n=INTEGERS),
    Case("n * torch.iinfo(torch.int8).max, n.float() * torch.finfo(torch.half).eps", n=INTEGERS),
    Case(
        "torch.from_numpy(n.cpu().numpy()) * n[0, 0].item() + sum(n.tolist()[1])",
        n=INTEGERS,
        **READS_VALUES,
    ),
    Case("x + x.new_tensor([1, 2, 3, 4])", x=X, **UPLOADS),
    Case(
        f"-torch.tensor([[1, 2]], {ON_DEVICE}), x + torch.as_tensor([0.5], {ON_DEVICE})",
        x=X,
        **UPLOADS,
    ),
    Case(f"[torch.arange(*a, {ON_DEVICE}) for a in ([4], [5, -2, -3], [0, 1, 0.3], [2.0])]", x=X),
    Case(f"torch.arange(1, 4, dtype=torch.float32, {ON_DEVICE})", x=X),
    Case(f"[torch.linspace(-1, 0.3, steps, {ON_DEVICE}) for steps in (1, 2, 7)]", x=X),
    Case(f"torch.eye(3, {ON_DEVICE}), torch.eye(2, 4, dtype=torch.long, {ON_DEVICE})", x=X),
    Case("x.long(), x.int(), x.bool(), x.abs().byte(), x.to(torch.int16), x.double()", x=X),
    Case(
        "n.float(), n.type(torch.float32), n.type_as(x), n.to(x), x.to(x.device)", x=X, n=INTEGERS
    ),
]

POINTWISE = [
    Case("x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.sinh(), x.cosh()", x=UNIT),
    Case("x.log2(), x.log10(), x.log1p(), x.expm1(), x.rsqrt(), x.reciprocal()", x=POSITIVE),
    Case("torch.exp(x), torch.log(x), torch.sqrt(x), x.square(), x.neg(), abs(-x)", x=POSITIVE),
    Case("x.erf(), torch.erf(x * 4)", x=X),
    Case("x.floor(), x.ceil(), x.round(), x.trunc(), x.sign(), x.round(decimals=1)", x=X),
    Case("x.round(), n.round(), n.sign(), n.abs()", x=constant([0.5, 1.5, -2.5]), n=INTEGERS),
    Case("torch.sigmoid(x), torch.tanh(x), torch.relu(x), torch.softmax(x, 0)", x=X),
    Case("x.softmax(-1, dtype=torch.float64), torch.log_softmax(x, dim=0)", x=X),
    Case("x.add(y, alpha=2), x.sub(y, alpha=3), x.mul(y), torch.div(x, y)", x=X, y=Y),
    Case("x.addcmul(y, z, value=2), x.addcdiv(y, z), x.lerp(y, 0.3)", x=X, y=Y, z=POSITIVE),
    Case(
        "x % y, 5 % (y > 1).add(2), x % -0.7, x.fmod(y), torch.remainder(x, 0.6)", x=X, y=POSITIVE
    ),
    Case(
        "x.detach() // 0.7, x.detach().floor_divide(2), x.div(y, rounding_mode='floor')",
        x=X,
        y=POSITIVE,
    ),
    Case("x.div(y, rounding_mode='trunc')", x=X, y=POSITIVE),
    Case("n // 4, n % 4, n // -4, n % -4, n.fmod(4), n.div(-4, rounding_mode='trunc')", n=INTEGERS),
    Case("n + n, 3 - n, n * 2, n**2, n.clamp(-2, 3), n.maximum(-n), n.minimum(-n)", n=INTEGERS),
    Case(
        "n / 4, 300 / (n * n + 1), n / (n * n + 1), n.abs().byte() / 300, m / 2", n=INTEGERS, m=MASK
    ),
    Case(
        "n * 0.5, 0.5 - n, m + 0.5, n.abs() ** 0.5, 1.5**n, n % 2.5, n // 2.5", n=INTEGERS, m=MASK
    ),
    Case(
        "x + n, n * x, x / (n * n + 1), x.maximum(n), torch.cat([n, x]), x * m",
        x=X,
        n=INTEGERS,
        m=MASK,
    ),
    Case(
        "n.clamp(0, 2.5), x.clamp(max=n), x.where(m, n), n.where(m, 0.5)", x=X, n=INTEGERS, m=MASK
    ),
    Case(
        "n.exp(), n.abs().sqrt(), n.sin(), n.sigmoid(), n.atan2(n + 1), n.logsumexp(1)", n=INTEGERS
    ),
    Case("x**y, 2**y, torch.pow(10, y), x.pow(3)", x=POSITIVE, y=Y),
    Case("torch.atan2(x, y), x.atan2(y * 0)", x=X, y=Y),
    Case("x.maximum(y), torch.minimum(x, y), torch.max(x, y), x.min(y)", x=X, y=Y),
    Case("x.maximum(x), x.minimum(x)", x=X),
    Case("x.clamp(-1, 1), x.clamp(min=0), x.clip(max=0.5), x.clamp(1, -1)", x=X),
    Case("x.clamp_min(0.1), x.clamp_max(0.1), x.clamp(y, y + 1), x.clamp(max=y)", x=X, y=Y),
    Case("x.eq(3), x.ne(3), x.lt(2), x.le(2), torch.gt(x, x[0]), x.ge(x[0])", x=TIES),
    Case(f"{WITH_NAN}.isnan(), z.isinf(), z.isfinite(), z.nan_to_num(2, 3, 4)", x=SPECIAL),
    Case(
        f"{WITH_NAN}.isclose(z + 1e-6), z.isclose(z, equal_nan=True), z.isclose(x + 1, 0, 2)",
        x=SPECIAL,
    ),
    Case("a & b, a | b, a ^ b, ~a, True & a, a.bitwise_not()", a=MASK, b=booleans(4)),
    Case("a.bitwise_and(b), a.bitwise_or(b), torch.bitwise_xor(a, b)", a=MASK, b=booleans(4)),
    Case("n & 6, n | 1, n ^ n[0], ~n", n=INTEGERS, not_exportable="opset 13 has no bitwise ops"),
    Case(
        "x.logical_and(b), x.logical_or(b), x.logical_xor(b), torch.logical_not(x)", x=TIES, b=MASK
    ),
    Case(
        "x * torch.allclose(x, x + 1e-9) + torch.equal(x, x) + x.equal(x[0]) + (x[1, 1] in +x)",
        x=X,
        **READS_VALUES,
    ),
]

REDUCTIONS = [
    Case("torch.sum(x, (0, 2)), x.mean(dim=1, keepdim=True), x.sum().sum(0).cumsum(0)", x=CUBE),
    Case("m.sum(1), m.sum(dtype=torch.float32), m.count_nonzero(0)", m=MASK),
    Case("m.byte().sum() - 99, m.byte().cumsum(1) - 9, m.byte().prod(0) - 2", m=MASK),
    Case("x.prod(), x.prod(1, keepdim=True), (x * (x > -1)).prod(0)", x=X),
    Case("x.amax((0, 2)), x.amin(1, keepdim=True), x.max(), torch.min(x)", x=CUBE),
    Case("(*x.max(1), *torch.min(x, dim=-1, keepdim=True), x.max(0).values)", x=CUBE),
    Case("x.max(1).indices, x.argmax(1), x.argmin(1), x.argmax(), (x > 1).int().argmax(0)", x=TIES),
    Case("x.argmin(keepdim=True), torch.argmax(x, dim=-2, keepdim=True)", x=CUBE),
    Case("m.any(), m.all(), m.any(1), torch.all(m, dim=0, keepdim=True), x.all(1)", m=MASK, x=TIES),
    Case("x.var(), x.var(1), x.var((0, 2), False, True), x.var(-1, correction=2)", x=CUBE),
    Case("x.std(False), x.std(dim=1, unbiased=False, keepdim=True), torch.std(x, 0)", x=X),
    Case("(*torch.var_mean(x, 1), *torch.std_mean(x, dim=0, keepdim=True))", x=X),
    Case("[x.norm(p, 1) for p in (1, 2, 3, torch.inf, -torch.inf)]", x=X),
    Case("x.norm(), torch.norm(x, dim=-1, keepdim=True), (x * 0).norm(), x.detach().norm(0)", x=X),
    Case("torch.linalg.norm(x), torch.linalg.norm(x, 1, 0), torch.linalg.vector_norm(x, 3)", x=X),
    Case("x.logsumexp(1), torch.logsumexp(x * 300, (0, 1), keepdim=True)", x=X),
    Case("x.logsumexp(1)", x=constant([[-math.inf, -math.inf], [0, math.inf], [-math.inf, 1]])),
    Case(
        "x.cumsum(0), torch.cumsum(x, -1), m.cumsum(1), m.cumsum(0, dtype=torch.float)", x=X, m=MASK
    ),
    Case("(*x.sort(), *torch.sort(x, 1, descending=True), x.argsort(0))", x=CUBE),
    Case("x.argsort(stable=True), x.argsort(dim=1, descending=True, stable=True)", x=TIES),
    Case("(*x.topk(2), *torch.topk(x, 1, dim=1, largest=False))", x=CUBE),
    Case("(x.median(), *x.median(1), *x.median(0, keepdim=True))", x=X),
]

ROWS, INDEX = integers(5, low=-3, high=3), integers(2, 5, high=4)
DISTINCT = constant([[3, 0], [1, 2], [2, 0]])
SELECTION = [
    Case("torch.where(m, x, y), torch.where(m, 1.5, x), x.where(m, 0)", m=MASK, x=X, y=Y),
    Case("torch.where(m, 1.0, 0.0), torch.where(m, 1, 0), torch.where(m, ~m, m)", m=MASK),
    Case("x.masked_fill(m, 2), x.masked_fill(m[0], y[0]), m.masked_fill(m, 0)", m=MASK, x=X, y=Y),
    Case("x.masked_fill(x < x.amax(1, True), -torch.inf).softmax(1)", x=X),
    Case("x.tril(), x.triu(1), torch.tril(x, -1), (x > 0).triu()", x=CUBE),
    Case("x.diagonal(), x.diagonal(1, 1, 2), x.diagonal(-1, -1, 0), x[0].trace()", x=CUBE),
    Case("x.diag(1), y.diag(), torch.diag(y, -2)", x=X, y=Y),
    Case("x[i], x[:, i], x[i, i], x[i[:, None], i], x[i[0]], x[None, ..., i]", x=X, i=ROWS),
    Case("x[i % 2, :, i], x[:, i, i], x[1, i], x[:, i, 0], x[i % 2, :, 0]", x=CUBE, i=ROWS),
    Case("x[:, :2], x[..., 2, :], x[None, :, -1], x[:, ::2], x[:, 0]", x=CUBE),
    Case("x[..., 0], x[1], x[..., 1], x[...], x[:], x * 2, x[0], x[1], x[0, 1]", x=CUBE),
    Case("x.gather(1, i), torch.gather(x.T, 0, i.T)", x=X, i=INDEX),
    Case("x.take_along_dim(i[:1], 1), torch.take_along_dim(x, i)", x=X, i=INDEX),
    Case("x.index_select(1, i[0]), torch.index_select(x, -1, i[1, 1])", x=X, i=INDEX),
    Case(
        "x.scatter(1, i, y[:, :2]), x.scatter(1, i, 2.5), x.scatter(1, i, value=1)",
        x=X,
        y=X,
        i=DISTINCT,
    ),
    Case("x.scatter_add(1, i, y)", x=floats(2, 4), y=floats(2, 5), i=INDEX),
    Case("torch.zeros_like(i).scatter_add(1, i, i)", i=INDEX),
    Case("x.index_add(1, i[0], y, alpha=2)", x=X, y=floats(3, 5), i=INDEX),
    Case("x[m], x[m[:, 0]], x.masked_select(m[0])", x=X, m=MASK, **DATA_DEPENDENT),
    Case("(m.nonzero(), *m.nonzero(as_tuple=True), *torch.where(m))", m=MASK, **DATA_DEPENDENT),
    Case(
        "(i.unique(), *i.unique(return_inverse=True, return_counts=True))",
        i=INDEX,
        **DATA_DEPENDENT,
    ),
    Case(
        "i[0].bincount(minlength=6), i[:, 0].bincount(w)",
        i=INDEX,
        w=constant([0.5, 2]),
        **DATA_DEPENDENT,
    ),
]

PRODUCTS = [
    Case("torch.matmul(x, y), x.bmm(x.mT), x[0].mm(x[1].T), y.dot(y), y.outer(y)", x=CUBE, y=Y),
    Case("torch.cdist(x, y), torch.cdist(x, y, p=1)", x=CUBE, y=floats(5, 4)),
    Case("torch.einsum('bhqd,bhkd->bhqk', q, k)", q=floats(2, 2, 3, 4), k=floats(2, 2, 5, 4)),
    Case("torch.einsum('bhwc,hkc->bhwk', [q, r])", q=floats(2, 2, 3, 4), r=floats(2, 5, 4)),
    Case("torch.einsum('...ij,...kj', x, y)", x=floats(2, 1, 3, 4), y=floats(3, 2, 4)),
    Case("torch.einsum('ij,jk,kl->li', x, y, x)", x=X, y=floats(4, 3)),
    Case("torch.einsum('ij,ij->', x, y)", x=X, y=floats(3, 1)),
    Case("[torch.einsum(e, x) for e in ('iij->ji', 'iij', 'kji', 'a...->...')]", x=floats(3, 3, 2)),
    Case("[torch.einsum(e, y, y) for e in ('i,j', 'i,i', 'i , i -> i', 'i,j->j')]", y=Y),
]

IN_PLACE = [
    Case("x.clone().add_(y, alpha=2).mul_(3).sub_(1).div_(2).neg_().clamp_(-3, 3)", x=X, y=Y),
    Case("x.clone().addcmul_(y, y).lerp_(y, 0.2).masked_fill_(m, 0).tril_()", x=X, y=Y, m=MASK),
    Case("x.clone().sigmoid_(), x.clone().relu_(), (x * x).sqrt_(), (x + 0).exp_()", x=X),
    Case("torch.zeros_like(x).copy_(y), x + torch.empty_like(x).fill_(2)", x=X, y=Y),
    Case("torch.ones_like(x).zero_().scatter_(1, i, x[:, :2]).unsqueeze_(0)", x=X, i=DISTINCT),
    Case("x.clone().abs_().add_(1).log_().add_(1).pow_(2).rsqrt_(), (-x).tanh_()", x=X),
    Case("x.clone().reciprocal_()", x=POSITIVE),
    Case("x.clone().clamp_min_(-1).clamp_max_(1).clip_(0).addcdiv_(x, y).triu_()", x=X, y=POSITIVE),
    Case(
        "(x * 3).ceil_(), (x * 3).floor_(), (x * 3).round_(), (x * 3).trunc_(), (-x).sign_()", x=X
    ),
    Case(
        "x.clone().remainder_(0.7).nan_to_num_()[None].clone().squeeze_(0), x.floor().detach_()",
        x=X,
    ),
    Case("x.clone().scatter_add_(1, i, x[:, :2]).index_add_(1, i[0], x[:, 2:])", x=X, i=DISTINCT),
    *(
        Case(f"(z := x.clone()).__setitem__({index}, {value}) or z", x=X, y=Y, m=MASK, i=DISTINCT)
        for index, value in [
            ("1", "y"),
            ("(slice(None), slice(1, 3))", "y[:2]"),
            ("(..., 0)", "2"),
            ("(slice(1, None),)", "x[None, :-1]"),
            ("m", "-1.5"),
            ("m[:, 0]", "y[0]"),
            ("(i[:2, 1], i[:2, 0])", "y[:2]"),
        ]
    ),
]

# The numbers differ from PyTorch's, so these compare only what holds for every draw.
IS_RANDOM = {"not_exportable": "it is random"}
RANDOM = [
    Case(f"torch.rand(2, 3, {ON_DEVICE}).floor(), torch.rand_like(x).floor()", x=X, **IS_RANDOM),
    Case(f"torch.randn((2, 3), {ON_DEVICE}) < 9, torch.randn_like(x) < 9", x=X, **IS_RANDOM),
    Case(f"torch.normal(x, 0), torch.normal(2, 0, (3,), {ON_DEVICE})", x=TIES, **IS_RANDOM),
    Case(f"torch.randint(4, 6, (9,), {ON_DEVICE}) // 2", x=X, **IS_RANDOM),
    Case(f"torch.randint(3, (9,), {ON_DEVICE}) // 3", x=X, **IS_RANDOM),
    Case(f"torch.randperm(5, {ON_DEVICE}).sort().values", x=X, **IS_RANDOM),
    Case("torch.bernoulli(m.float()), m.float().bernoulli_(1)", m=MASK, **IS_RANDOM),
    Case("x.clone().uniform_(2, 3).floor(), x.clone().normal_(5, 0)", x=TIES, **IS_RANDOM),
    Case("x.multinomial(1), x.multinomial(3, True)", x=constant([[0, 2.0], [1, 0]]), **IS_RANDOM),
]

STATE = [
    Case("x.view(torch.Size([4, 3])) * isinstance(x, torch.Tensor)", x=X),
    Case("torch.set_grad_enabled(False)(lambda: x.floor() * torch.is_grad_enabled())()", x=X),
    Case("torch.inference_mode()(x.floor)(), torch.no_grad()(torch.enable_grad()(x.exp))()", x=X),
    Case("x.floor().detach().requires_grad_() * 2", x=X),
    Case("x * torch.Generator().manual_seed(3).initial_seed()", x=X),
]

CASES = SHAPE + CREATION + POINTWISE + REDUCTIONS + SELECTION + PRODUCTS + IN_PLACE + RANDOM + STATE

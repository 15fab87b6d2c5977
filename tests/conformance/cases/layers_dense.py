from tests.conformance.case import Case, constant, floats, images, integers

IMAGES = images(2, 4, 5, 3)
READS_HOST = "the number of classes is read on the host"

CASES = [
    Case("layer(x)", layer="nn.Identity(3, unused=1)", x=floats(2, 3)),
    Case("layer(i)", layer="nn.Embedding(5, 3)", i=integers(2, 6, high=5)),
    Case("F.embedding(i, w)", i=integers(7, high=4), w=floats(4, 2)),
    Case("F.one_hot(i, 5)", i=integers(2, 3, high=5)),
    Case(
        "F.one_hot(i)", i=constant([2, 0, 2]), not_exportable=READS_HOST, not_capturable=READS_HOST
    ),
    Case("F.linear(x, w, b)", x=floats(2, 4), w=floats(4, 3, torch_axes=(1, 0)), b=floats(3)),
    Case("layer(x)", layer="nn.Linear(4, 2, bias=False)", x=floats(4)),
    Case(
        "layer(x), nn.Flatten()(x), nn.Flatten(2, 3)(x)",
        layer="nn.Flatten(0, 1)",
        x=floats(2, 3, 4, 5),
    ),
    Case("layer(x)", layer="nn.Unflatten(1, (2, -1))", x=floats(3, 6)),
    Case("F.dropout(x, 0.3, False), F.dropout(x, 1.0), F.dropout(x, p=0.0)", x=floats(3, 4)),
    Case("layer(x), F.dropout2d(x, training=False)", layer="nn.Dropout2d(0.0)", x=IMAGES),
    Case("layer(x), F.dropout1d(x, 1.0)", layer="nn.Dropout1d(0.0)", x=images(2, 4, 3)),
    Case("layer(x)", layer="nn.Dropout(0.0, inplace=True)", x=floats(3)),
    Case("F.normalize(x), F.normalize(x, 1, 0), F.normalize(x, eps=9.0)", x=floats(3, 4)),
    Case("F.normalize(x)", x=IMAGES),
    Case("F.cosine_similarity(x, y), nn.CosineSimilarity()(x, y)", x=floats(3, 4), y=floats(1, 4)),
    Case("F.cosine_similarity(x, y, dim=1)", x=floats(3, 2, 4), y=floats(4)),
    Case("F.cosine_similarity(x, y)", x=IMAGES, y=IMAGES, returns_images=False),
    Case("F.pairwise_distance(x, y, 3, 0.1, True)", x=floats(3, 4), y=floats(4)),
]

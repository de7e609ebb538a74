"""Small models of the kinds that users bring, trained on simulated rows."""

from functools import cache

import torch
from torch import nn

from secateur import Feature, Task

CLASSES = 4


def mlp():
    return nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, CLASSES)
    )


class ResidualCnn(nn.Module):
    """Has a residual, a depthwise convolution, a concatenation, both kinds of norm and a flattening."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.inner = nn.Sequential(nn.Conv2d(16, 24, 1), nn.ReLU())
        self.depthwise = nn.Conv2d(24, 24, 3, padding=1, groups=24)
        self.outer = nn.Conv2d(24, 16, 1)
        self.side = nn.Sequential(nn.Conv2d(16, 12, 1), nn.GroupNorm(6, 12), nn.ReLU())
        self.merge = nn.Conv2d(28, 12, 3, stride=2, padding=1)
        self.head = nn.Linear(48, CLASSES)

    def forward(self, x):
        x = self.stem(x.reshape(-1, 1, 4, 4))
        x = (x + self.outer(self.depthwise(self.inner(x)))).relu()
        return self.head(self.merge(torch.cat([x, self.side(x)], 1)).relu().flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 24)
        self.position = nn.Parameter(torch.randn(1, 4, 24))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 6, 48, 0.0, batch_first=True), 1)
        self.head = nn.Linear(24, CLASSES)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.reshape(-1, 4, 4)) + self.position).mean(1))


ARCHITECTURES = {"mlp": mlp, "cnn": ResidualCnn, "transformer": Transformer}


def blobs(rows, seed, batch=100):
    centres = torch.randn(CLASSES, 16, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (rows,), generator=random)
    inputs = centres[labels] + 1.2 * torch.randn(rows, 16, generator=random)
    return list(zip(inputs.split(batch), labels.split(batch), strict=True))


def fit(model, batches, loss, epochs):
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for inputs, target in batches * epochs:
        optimiser.zero_grad()
        loss(model(inputs), target).backward()
        optimiser.step()
    return model.eval()


@cache
def classifier(architecture="mlp"):
    torch.manual_seed(0)
    train = blobs(2000, 1)
    model = fit(ARCHITECTURES[architecture](), train, nn.functional.cross_entropy, 3)
    return Task(model, train, blobs(2000, 2), blobs(2000, 3))


class ClickModel(nn.Module):
    """Takes a dict and returns probabilities. An item and the items seen before it share a table."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(31, 4), nn.Embedding(22, 4, padding_idx=0)
        self.mlp = nn.Sequential(nn.Linear(13, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x):
        parts = (
            self.users(x["user"]),
            self.items(x["item"]),
            self.items(x["seen"]).sum(1),
            x["price"][:, None],
        )
        return self.mlp(torch.cat(parts, 1)).sigmoid().squeeze(1)


USERS = {f"u{number}": number for number in range(1, 31)}
ITEMS = {100 + number: number for number in range(2, 22)}
FEATURES = (
    Feature("user", USERS, table="users"),
    Feature("price"),
    Feature("item", ITEMS, unknown=1, table="items"),
    Feature("history", ITEMS, unknown=1, table="items", input="seen", width=2),
)


def clicks(rows, seed):
    torch.manual_seed(seed)
    user, item, price = torch.randint(31, (rows,)), torch.randint(1, 22, (rows,)), torch.rand(rows)
    seen = torch.randint(1, 22, (rows, 2)) * (torch.arange(2) < torch.randint(3, (rows, 1)))
    clicked = torch.bernoulli((2 * (user % 2) + item % 3 - 3 * price - 1).sigmoid())
    inputs = {"user": user, "item": item, "seen": seen, "price": price}
    parts = torch.arange(rows).split(200)
    return [({name: values[part] for name, values in inputs.items()}, clicked[part]) for part in parts]


@cache
def ranker():
    train, valid, test = clicks(6000, 1), clicks(3000, 2), clicks(3000, 3)
    return Task(
        fit(ClickModel(), train, nn.functional.binary_cross_entropy, 8), train, valid, test, "auc", FEATURES
    )


class NewestItem(nn.Module):
    """Reads only the first id of a list, which a sum of the list's vectors cannot tell from the others."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(22, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, seen):
        return self.mlp(self.items(seen[:, 0]))


def ordered_ranker():
    torch.manual_seed(0)
    seen = torch.randint(2, 22, (9000, 4))
    batches = list(
        zip(seen.split(200), torch.bernoulli((4.0 * (seen[:, :1] % 2) - 2).sigmoid()).split(200), strict=True)
    )
    model = fit(NewestItem(), batches[:15], nn.functional.binary_cross_entropy_with_logits, 6)
    return Task(
        model, batches[:15], batches[15:30], batches[30:], "auc", [Feature("seen", ITEMS, unknown=1, width=4)]
    )

"""The autoresearch decoder twice: as a region's graph, and in eager PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from stoker.region import DTYPES, TOKENS, Graph, Region

EPSILON = 1e-6
CAP = 15.0
GATE = 32


@dataclass(frozen=True)
class Decoder:
    layers: int = 2
    width: int = 64
    heads: int = 2
    vocab: int = 97
    batch: int = 2
    length: int = 24
    window: int = 7
    tables: str = "f32"
    tied: bool = False

    @property
    def head_size(self):
        return self.width // self.heads

    def shapes(self):
        width = self.width
        shapes = {"embed": (self.vocab, width), "keep": (1, self.layers)}
        shapes |= {"recall": (1, self.layers)} | ({} if self.tied else {"head": shapes["embed"]})
        for i in range(self.layers):
            shapes |= {f"{name}{i}": (width, width) for name in ("q", "k", "v", "out")}
            shapes |= {f"up{i}": (4 * width, width), f"down{i}": (width, 4 * width)}
            if i % 2:
                shapes |= {f"table{i}": (self.vocab, width), f"gate{i}": (self.heads, GATE)}
        return shapes

    def dtype_of(self, name):
        return self.tables if name.startswith(("embed", "table")) else "f32"

    def window_of(self, layer):
        return self.length if layer % 4 == 3 else self.window

    def draw_weights(self, device):
        weights = {}
        for name, (rows, cols) in self.shapes().items():
            values = torch.randn(rows, cols) * cols**-0.5 + (name == "keep")
            weights[name] = values.to(device, DTYPES[self.dtype_of(name)])
        return {name: w.requires_grad_() for name, w in weights.items()}

    def rates(self):
        return 1e4 ** -torch.arange(0, 1, 2 / self.head_size)

    def draw_batch(self, device):
        tokens, targets = torch.randint(self.vocab, (2, self.batch, self.length)).to(device)
        targets[0, :5] = -100
        return tokens.clone(), targets.clone()

    def region(self, wanted, **options):
        """Takes tokens, targets and the weights; gives the `wanted` ones of eager()'s results."""
        g = Graph()
        tokens, targets = g.input(TOKENS, 1, "int64"), g.input(TOKENS, 1, "int64")
        w = {
            name: g.input(*shape, self.dtype_of(name), True, name)
            for name, shape in self.shapes().items()
        }
        half, angles = self.head_size // 2, g.position() * g.table(self.rates().tolist())

        def rms(x, group=0):
            return x * (x.square().mean(group) + EPSILON).rsqrt()

        def positioned(x):
            cos, sin = angles.cos(), angles.sin()
            signs = (g.column(2 * half) < half).where(1.0, -1.0)
            turned = x.roll(2 * half, half) * (sin.tile(2 * half) * signs).tile(x.cols)
            return rms(x * cos.tile(x.cols) + turned, 2 * half)

        x = x0 = rms(w["embed"].gather(tokens))
        for i in range(self.layers):
            g.label = "attention"
            x = w["keep"].slice(i, 1) * x + w["recall"].slice(i, 1) * x0
            n = rms(x)
            q, k, v = (n.matmul(w[f"{name}{i}"]) for name in "qkv")
            if i % 2:
                gate = n.slice(0, GATE).matmul(w[f"gate{i}"])
                v = v + 2 * gate.sigmoid() * w[f"table{i}"].gather(tokens)
            mixed = positioned(q).attention(positioned(k), v, 2 * half, self.window_of(i))
            x = x + mixed.matmul(w[f"out{i}"])
            g.label = "mlp"
            x = x + rms(x).matmul(w[f"up{i}"]).maximum(0).square().matmul(w[f"down{i}"])
        g.label = "head"
        n, head = rms(x), w["embed" if self.tied else "head"]
        losses, counts = n.head_loss(head, targets, CAP), targets > -1
        ids = targets.maximum(0)
        unmasked = n.head_loss(head, ids, CAP)
        log_sums = unmasked + CAP * ((n * head.gather(ids)).sum() * (1 / CAP)).tanh()
        results = {
            "loss": losses.total() / counts.total(),
            "losses": losses,
            "hidden": n,
            "logits": n.matmul(head),
            "z_loss": (unmasked * counts).total() / counts.total()
            + 0.01 * log_sums.square().total() * (1 / (self.batch * self.length)),
        }
        outputs = [(results[name], "f32") for name in wanted]
        return Region(g, outputs, tokens=self.batch * self.length, length=self.length, **options)

    def eager(self, tokens, targets, weights):
        w = {name: tensor.float() for name, tensor in weights.items()}

        def rms(x):
            return F.rms_norm(x, x.shape[-1:], eps=EPSILON)

        def heads(x):
            return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        def positioned(x):
            a, b = heads(x).chunk(2, dim=-1)
            return rms(torch.cat([a * cos + b * sin, b * cos - a * sin], -1))

        position = torch.arange(self.length, device=tokens.device)
        angles = position[:, None] * self.rates().to(tokens.device)
        cos, sin = angles.cos(), angles.sin()
        distance = position[:, None] - position
        x = x0 = rms(w["embed"][tokens])
        for i in range(self.layers):
            x = w["keep"][0, i] * x + w["recall"][0, i] * x0
            n = rms(x)
            q, k, v = (F.linear(n, w[f"{name}{i}"]) for name in "qkv")
            v = heads(v)
            if i % 2:
                gate = F.linear(n[..., :GATE], w[f"gate{i}"]).sigmoid()
                v = v + 2 * heads(gate) * heads(w[f"table{i}"][tokens])
            seen = (distance >= 0) & (distance <= self.window_of(i))
            mixed = F.scaled_dot_product_attention(positioned(q), positioned(k), v, seen)
            x = x + F.linear(mixed.transpose(1, 2).flatten(2), w[f"out{i}"])
            x = x + F.linear(F.linear(rms(x), w[f"up{i}"]).relu().square(), w[f"down{i}"])
        n = rms(x).flatten(0, 1)
        logits = F.linear(n, w["embed" if self.tied else "head"]).float()
        capped = CAP * (logits / CAP).tanh()
        loss = F.cross_entropy(capped, targets.flatten()).view(1, 1)
        return {
            "loss": loss,
            "losses": F.cross_entropy(capped, targets.flatten(), reduction="none")[:, None],
            "hidden": n,
            "logits": logits,
            "z_loss": loss + 0.01 * capped.logsumexp(-1).square().mean(),
        }

"""docs/nanochat.md in PyTorch and float64, on tensors with our names."""

import math

import torch

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 2**-23).sqrt()


def attend(q, k, v, window):
    """Each is (sequences, length, heads, head size)."""
    length, size = q.shape[1], q.shape[3]
    at = torch.arange(length)
    angles = at[:, None, None] * 1e5 ** (-torch.arange(0, size, 2).double() / size)

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(-1j * angles)
        return 1.2 * rms(torch.cat([pairs.real, pairs.imag], -1))

    scores = torch.einsum("sihc,sjhc->shij", turned(q), turned(k)) / math.sqrt(size)
    back = at[:, None] - at
    shares = scores.masked_fill((back < 0) | (back > window), -math.inf).softmax(-1)
    return torch.einsum("shij,sjhc->sihc", shares, v).flatten(2)


def logits(w, tokens, model):
    """`model` is the config's section of that name."""
    layers, by_head = model["layers"], (*tokens.shape, model["heads"], -1)
    e = rms(w["embed"][tokens])
    before = torch.nn.functional.pad(e, (0, 0, 1, -1))
    x = x0 = e + w["smear_scale"] * (e[..., :24] @ w["smear_gate"].T).sigmoid() * before
    for index in range(layers):
        own = {name.removeprefix(f"layers.{index}."): tensor for name, tensor in w.items()}
        x = w["residual_scale"][index] * x + w["embed_scale"][index] * x0
        n = rms(x)
        q, k, v = ((n @ own[name].T).view(by_head) for name in "qkv")
        if "value_gate" in own:
            gate = 3 * (n[..., :12] @ own["value_gate"].T).sigmoid()
            v = v + gate[..., None] * own["value_embed"][tokens].view(by_head)
        is_full = index % 4 == 3 or index == layers - 1
        x = x + attend(q, k, v, model["context" if is_full else "window"]) @ own["out"].T
        x = x + (rms(x) @ own["up"].T).relu().square() @ own["down"].T
        if index == layers // 2:
            middle = x
    return 15 * (rms(x - w["backout_scale"] * middle) @ w["head"].T / 15).tanh()


def orthogonal(x):
    x = x * (x.norm() / math.sqrt(len(x))) / x.norm(dim=1, keepdim=True).clamp(min=1e-6)
    left, values, right = torch.linalg.svd(x / (1.01 * x.norm() + 1e-6), full_matrices=False)
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    return left * (values * math.sqrt(len(values)) / values.norm().clamp(min=1e-6)) @ right


class Optimizer:
    def __init__(self, config):
        self.keys, self.steps, self.state = config["optim"], config["train"]["steps"], {}
        by_width = math.sqrt(768 / config["model"]["width"])
        self.adam_groups = {
            "head": (self.keys["head_lr"] * by_width, 0.8, 0.96, 0.01),
            "embed": (self.keys["embed_lr"] * by_width, 0.8, 0.995, 0.001),
            "value_embed": (self.keys["embed_lr"] * by_width / 2, 0.8, 0.995, 0.01),
            "residual_scale": (self.keys["residual_scale_lr"], 0.8, 0.95, 0.05),
            "embed_scale": (self.keys["embed_scale_lr"], 0.96, 0.95, 0),
            **dict.fromkeys(["smear_gate", "smear_scale", "backout_scale"], (0.2, 0.8, 0.95, 0)),
        }

    def average(self, key, beta, fresh):
        self.state[key] = beta * self.state.get(key, 0) + (1 - beta) * fresh
        return self.state[key]

    def change(self, name, w, gradient, done):
        """What a step takes from the tensor, after `done` others."""
        warmup, rise = self.keys["warmup_steps"], self.keys["muon_momentum_steps"]
        fallen = max(1 - (self.steps - done) / round(0.65 * self.steps), 0)
        share = (done + 1) / warmup if done < warmup else 1 - 0.95 * fallen
        if group := self.adam_groups.get(name.rpartition(".")[2]):
            rate, beta1, beta2, decay = group
            m = self.average((name, "m"), beta1, gradient) / (1 - beta1 ** (done + 1))
            v = self.average((name, "v"), beta2, gradient**2) / (1 - beta2 ** (done + 1))
            return share * rate * (m / (v.sqrt() + self.keys["epsilon"]) + decay * w)

        mu = 0.85 + 0.12 * done / rise if done < rise else 0.97 - 0.07 * fallen
        x = orthogonal(mu * self.average((name, "m"), mu, gradient) + (1 - mu) * gradient)
        rows, cols = w.shape
        squares = x.square().mean(1 if rows >= cols else 0, keepdim=True)
        update = x / self.average((name, "v"), 0.9, squares).clamp(min=1e-10).sqrt()
        update *= x.norm() / update.norm()
        decay = self.keys["weight_decay"] * (1 + math.cos(math.pi * done / self.steps)) / 2
        rate = share * self.keys["lr"] * math.sqrt(max(1, rows / cols))
        return rate * (update + decay * w * (update * w >= 0))


def train(weights, ids, config):
    """Each step's loss, and the last weights."""
    w = {name: torch.tensor(tensor).double().requires_grad_() for name, tensor in weights.items()}
    optimizer, losses = Optimizer(config), []
    batch, length = config["train"]["batch_tokens"], config["model"]["context"]
    for done in range(config["train"]["steps"]):
        tokens = torch.tensor(ids[done * batch : (done + 1) * batch + 1]).long()
        scores = logits(w, tokens[:-1].view(-1, length), config["model"])
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[1:])
        losses.append(loss.item())
        for name, gradient in zip(w, torch.autograd.grad(loss, list(w.values())), strict=True):
            w[name].data -= optimizer.change(name, w[name].data, gradient, done)
    return losses, {name: tensor.detach().numpy() for name, tensor in w.items()}

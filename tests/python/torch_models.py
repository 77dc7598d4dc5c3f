"""A small PyTorch language model, and changes to it of the kinds that researchers try."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH, HEADS, LENGTH, BATCH = 53, 32, 2, 12, 3
HEAD_SIZE = WIDTH // HEADS


def rms(x):
    return F.rms_norm(x, x.shape[-1:])


def linear(inputs=WIDTH, outputs=WIDTH, bias=False):
    return nn.Linear(inputs, outputs, bias=bias)


def vector(*shape):
    return nn.Parameter(0.5 * torch.randn(shape))


def angles(pairs=HEAD_SIZE // 2):
    return torch.arange(4 * LENGTH)[:, None, None] * 100 ** (-torch.arange(pairs) / pairs)


def batch(rows=BATCH, length=LENGTH, device="cpu"):
    ids = torch.randint(VOCAB, (rows, length + 1), device=device)
    tokens, targets = ids[:, :-1].clone(), ids[:, 1:].clone()
    targets[0, :2] = -1
    return tokens, targets


class Plain(nn.Module):
    """One layer. Subclasses replace its pieces, and make their own parameters in `more`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), linear(WIDTH, VOCAB)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear()
        self.up, self.down = linear(WIDTH, 2 * WIDTH), linear(2 * WIDTH, WIDTH)
        self.register_buffer("cos", angles().cos(), persistent=False)
        self.register_buffer("sin", angles().sin(), persistent=False)
        for name, part in self.more().items():
            setattr(self, name, part)

    def more(self):
        return {}

    def embed(self, tokens):
        return self.embedding(tokens)

    def norm(self, x):
        return rms(x)

    def position(self, x):
        cos, sin = self.cos[: x.size(1)], self.sin[: x.size(1)]
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attend(self, q, k, v, tokens):
        """Each is (batch, heads, length, head size)."""
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def attention(self, n, tokens):
        q, k, v = self.qkv(n).unflatten(-1, (3, HEADS, -1)).unbind(2)
        q, k, v = (x.transpose(1, 2) for x in (self.position(q), self.position(k), v))
        return self.out(self.attend(q, k, v, tokens).transpose(1, 2).flatten(2))

    def activation(self, h):
        return F.relu(h).square()

    def mlp(self, n):
        return self.down(self.activation(self.up(n)))

    def layer(self, x, tokens):
        x = x + self.attention(self.norm(x), tokens)
        return x + self.mlp(self.norm(x))

    def logits(self, x):
        return self.head(self.norm(x))

    def loss(self, logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    def forward(self, tokens, targets):
        return self.loss(self.logits(self.layer(self.embed(tokens), tokens)), targets)


IDEAS, FALLBACKS = {}, {}


def idea(model):
    IDEAS[model.__name__] = model
    return model


def falls_back_at(word):
    """`word` is in the warning."""
    return lambda model: FALLBACKS.setdefault(model.__name__, (model, word))[0]


def causal(x):
    length = x.size(-2)
    return torch.ones(length, length, dtype=torch.bool, device=x.device).tril()


idea(Plain)

# Mixing along the sequence.


@idea
class TokenShift(Plain):
    def more(self):
        return {"share": vector(1, 1, WIDTH)}

    def mlp(self, n):
        return super().mlp(torch.lerp(n, F.pad(n, (0, 0, 1, -1)), self.share.sigmoid()))


@idea
class CausalConvolution(Plain):
    def more(self):
        return {"mix": nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH)}

    def norm(self, x):
        return rms(x + F.silu(self.mix(x.transpose(1, 2)))[..., : x.size(1)].transpose(1, 2))


@idea
class GroupedConvolutions(Plain):
    def more(self):
        return {
            "wider": nn.Conv1d(WIDTH, 2 * WIDTH, 2, groups=WIDTH),
            "grouped": nn.Conv1d(2 * WIDTH, WIDTH, 2, groups=2),
        }

    def mlp(self, n):
        for convolution in (self.wider, self.grouped):
            n = convolution(F.pad(n.mT, (1, 0))).mT
        return super().mlp(n)


@idea
class RunningMean(Plain):
    def mlp(self, n):
        counts = torch.arange(1, n.size(1) + 1, device=n.device)[:, None]
        return super().mlp(n + n.cumsum(1) / counts)


@idea
class PooledNeighbours(Plain):
    def mlp(self, n):
        padded = F.pad(n.transpose(1, 2), (2, 0))
        pooled = F.avg_pool1d(padded, 3, 1) + F.max_pool1d(padded, 3, 1)
        return super().mlp((pooled + padded.unfold(2, 3, 1).amax(-1)).mT)


@idea
class ShiftedKeysInPlace(Plain):
    def position(self, x):
        x = super().position(x)
        x[:, 1:, :, HEAD_SIZE // 2 :] = x[:, :-1, :, HEAD_SIZE // 2 :].clone()
        x[:, 0] *= 2
        return x


@idea
class RolledDifferences(Plain):
    def embed(self, tokens):
        e = super().embed(tokens)
        change = e[:, 1:] - 0.5 * e[:, :-1]  # never zero, where its direction has no gradient
        steps = F.normalize(change, dim=-1) / e[:, :-1].square().sum(-1, True).sqrt()
        return e + F.pad(steps, (0, 0, 1, 0)) + 0.1 * e.roll(2, 1)


@idea
class HashedTrigrams(Plain):
    def more(self):
        return {"grams": nn.Embedding(101, WIDTH // 2, padding_idx=7)}

    def embed(self, tokens):
        small = tokens.int()
        before = F.pad(small, (1, 0))[:, :-1]
        wrapped = (small * 1000000007 ^ before * 998244353).long()
        mixed = (wrapped >> 3 | F.pad(tokens, (2, -2)) << 5) // 6
        rows = torch.stack([wrapped, mixed], -1) % 101
        return super().embed(tokens) + self.grams(rows).flatten(2)


# Positions.


@idea
class InterleavedRotary(Plain):
    def position(self, x):
        cos, sin = self.cos[: x.size(1)], self.sin[: x.size(1)]
        a, b = x[..., ::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


@idea
class ComplexRotary(Plain):
    def position(self, x):
        turns = torch.complex(self.cos[: x.size(1)], self.sin[: x.size(1)])
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


@idea
class FilledInPlace(Plain):
    def embed(self, tokens):
        e, positions = super().embed(tokens), torch.arange(tokens.size(1), device=tokens.device)
        mixed, swapped = torch.zeros_like(e), torch.empty_like(e)
        mixed[:, 1:] = e[:, :-1]
        swapped[..., ::2], swapped[..., 1::2] = e[..., 1::2], -e[..., ::2]
        starts = torch.where(tokens % 5 == 0, positions, 0).cummax(1).values
        pairs = e.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1)
        return mixed + swapped + pairs + self.embedding(positions - starts)


@idea
class NormBeforePartialRotary(Plain):
    def position(self, x):
        a, b, still = rms(x).split([HEAD_SIZE // 4, HEAD_SIZE // 4, HEAD_SIZE // 2], -1)
        cos, sin = self.cos[: x.size(1), :, ::2], self.sin[: x.size(1), :, ::2]
        return 1.2 * torch.cat([a * cos - b * sin, a * sin + b * cos, still], -1)


@idea
class LearnedFrequencies(Plain):
    def more(self):
        return {"rates": vector(HEAD_SIZE // 2), "places": vector(1, 2 * LENGTH, WIDTH)}

    def embed(self, tokens):
        return super().embed(tokens) + self.places[:, : tokens.size(1)]

    def position(self, x):
        turned = torch.arange(x.size(1), device=x.device)[:, None, None] * self.rates.exp()
        a, b = x.chunk(2, -1)
        return torch.cat(
            [a * turned.cos() - b * turned.sin(), b * turned.cos() + a * turned.sin()], -1
        )


# Attention.


@idea
class WrittenOutAttention(Plain):
    def attend(self, q, k, v, tokens):
        scores = (q @ k.transpose(-2, -1)) * (0.7 / math.sqrt(HEAD_SIZE))
        scores = scores.masked_fill(~causal(q).triu(-4), -math.inf)
        return F.dropout(scores.softmax(-1), 0.0) @ v


@idea
class EinsumAttention(Plain):
    def attend(self, q, k, v, tokens):
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / 3 + torch.where(causal(q), 0, -1e9)
        return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


@idea
class SharedKeys(Plain):
    def attend(self, q, k, v, tokens):
        k, v = (x[:, :1].repeat_interleave(HEADS, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)


@idea
class DifferentialAttention(Plain):
    def more(self):
        return {"left": vector(8), "right": vector(8), "per_head": linear(HEAD_SIZE, HEAD_SIZE)}

    def attend(self, q, k, v, tokens):
        first, second = super().attend(q, k, v, tokens), super().attend(q.flip(1), k, v, tokens)
        return self.per_head(rms(first - (self.left * self.right).sum().exp() * second))


@idea
class OwnValueRemoved(Plain):
    def attend(self, q, k, v, tokens):
        y, unit = super().attend(q, k, v, tokens), F.normalize(v, dim=-1)
        return y - (y * unit).sum(-1, keepdim=True) * unit


@idea
class Documents(Plain):
    def attend(self, q, k, v, tokens):
        document = (tokens % 5 == 0).cumsum(1)
        mask = (document[:, :, None] == document[:, None]) & causal(q)
        return F.scaled_dot_product_attention(q, k, v, mask[:, None])


@idea
class OtherHeadSizes(Plain):
    def attend(self, q, k, v, tokens):
        narrow = super().attend(q, k, v[..., :8], tokens)
        return torch.cat([narrow, super().attend(q[..., :4], k[..., :4], v[..., 8:], tokens)], -1)


@idea
class HiddenTokens(Plain):
    def attend(self, q, k, v, tokens):
        return F.scaled_dot_product_attention(q, k, v, causal(q) & (tokens % 3 > 0)[:, None, None])


@idea
class TorchsOwnLayers(Plain):
    def more(self):
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, 0.0, batch_first=True)
        return {"encoder": layer, "heads": nn.MultiheadAttention(WIDTH, HEADS)}

    def layer(self, x, tokens):
        x = self.encoder(x, ~causal(x), is_causal=True)
        by_time = x.transpose(0, 1)
        return x + self.heads(by_time, by_time, by_time, attn_mask=~causal(x))[0].transpose(0, 1)


@idea
class WeightsForEachHead(Plain):
    def more(self):
        return {"own": vector(HEADS, HEAD_SIZE, HEAD_SIZE), "talk": vector(HEADS, HEADS)}

    def attend(self, q, k, v, tokens):
        y = super().attend(q @ self.own, k, torch.einsum("bhtd,hde->bhte", v, self.own), tokens)
        return torch.einsum("bhtd,gh->bgtd", y, self.talk)


# Norms and activations.


@idea
class DynamicTanh(Plain):
    def more(self):
        return {"slope": vector(), "gain": vector(WIDTH), "bias": vector(WIDTH)}

    def norm(self, x):
        return torch.addcmul(self.bias, self.gain, torch.tanh(self.slope * x * torch.tensor(0.7)))


@idea
class OtherNorms(Plain):
    def more(self):
        return {"groups": nn.GroupNorm(4, WIDTH), "layers": nn.LayerNorm(2 * WIDTH)}

    def norm(self, x):
        x = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-3)
        return self.groups(x.flatten(0, 1)).view_as(x) / x.abs().amax(-1, keepdim=True)

    def activation(self, h):
        return self.layers(F.gelu(h))


@idea
class ManyActivations(Plain):
    def more(self):
        return {"power": vector(2 * WIDTH), "slope": nn.PReLU()}

    def activation(self, h):
        smooth = (
            F.mish(h) + F.softplus(h, 2) + F.elu(h) + F.logsigmoid(h) + F.softsign(h) + h.sin() ** 3
        )
        kinked = F.hardswish(4 * h) + h.clamp(-0.2, 0.3) + self.slope(h) + torch.maximum(h, -2 * h)
        return (
            smooth + kinked + F.relu(h) ** 1.5 + (h.abs() + 0.5) ** self.power + h.square().log1p()
        )


@idea
class RareFunctions(Plain):
    def more(self):
        return {"shares": vector(3), "square": vector(WIDTH, WIDTH)}

    def mlp(self, n):
        h = n @ self.square.tril(-1) / 4
        pairs = h.unflatten(-1, (-1, 2)).prod(-1, True).expand(-1, -1, -1, 2).flatten(2)
        parts = [pairs, torch.copysign(h.abs().log1p(), n), h.hypot(n.abs() + 1)]
        return super().mlp(torch.tensordot(self.shares, torch.stack(parts), 1))


@idea
class GatedHalves(Plain):
    def activation(self, h):
        pairs = h[..., ::2] * F.silu(h[..., 1::2])
        return torch.cat([F.glu(h), pairs], -1) * h.unflatten(-1, (8, -1)).softmax(-2).flatten(2)


@idea
class StraightThroughRounding(Plain):
    def activation(self, h):
        with torch.no_grad():
            error = (h * 4).round() / 4 - h
        return F.relu(h + error, inplace=True) + (h.sign() - h).detach()


# Weights and connections.


@idea
class SharedLayers(Plain):
    def more(self):
        return {"depths": vector(3), "by_pass": vector(2, WIDTH)}

    def layer(self, x, tokens):
        states = [x]
        for index in range(2):
            states.append(
                checkpoint(
                    super().layer, states[-1] + self.by_pass[index], tokens, use_reentrant=False
                )
            )
        return (torch.stack(states) * self.depths.softmax(0)[:, None, None, None]).sum(0)

    def logits(self, x):
        return rms(x) @ self.embedding.weight.T


@idea
class NormalisedWeights(Plain):
    def more(self):
        return {
            "low": vector(WIDTH, 4),
            "high": vector(4, WIDTH),
            "heat": vector(1),
            "rows": vector(WIDTH),
        }

    def mlp(self, n):
        h = F.linear(n, F.normalize(self.up.weight, dim=1)) * 0.5
        return F.linear(F.relu(h), self.down.weight * self.rows[:, None]) + n @ self.low @ self.high

    def logits(self, x):
        return super().logits(x) * self.heat.exp()


@idea
class HyperConnections(Plain):
    def more(self):
        spread = nn.utils.parametrizations.weight_norm(linear(WIDTH, 9))
        return {"read": vector(3), "write": vector(3, 1), "spread": spread}

    def layer(self, x, tokens):
        streams = x[:, :, None] * self.write
        mixing = self.spread(x).unflatten(-1, (3, 3)).softmax(-1)
        branch = super().layer(self.read @ streams, tokens)
        return (mixing @ streams + branch[:, :, None]).mean(2)


@idea
class SoftExperts(Plain):
    def more(self):
        return {
            "router": linear(WIDTH, 3, bias=True),
            "experts": nn.ModuleList(linear() for _ in range(3)),
        }

    def mlp(self, n):
        shares = self.router(n).softmax(-1)
        return sum(shares[..., i, None] * expert(n).tanh() for i, expert in enumerate(self.experts))


# Losses.


@idea
class SmoothedLabels(Plain):
    def loss(self, logits, targets):
        return F.cross_entropy(
            logits.transpose(1, 2), targets, ignore_index=-1, label_smoothing=0.1
        )


@idea
class FocalLoss(Plain):
    def loss(self, logits, targets):
        logits = 6 * torch.sigmoid(logits / 2)
        chosen = logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None]).squeeze(-1)
        kept = targets >= 0
        each_sequence = (-((1 - chosen.exp()) ** 2) * chosen * kept).sum(1) / kept.sum(1)
        return each_sequence.mean()


@idea
class TwoTokensAhead(Plain):
    def more(self):
        return {"second": linear(VOCAB, VOCAB + 3, bias=True)}

    def loss(self, logits, targets):
        later = self.second(logits)[:, :-1, :VOCAB].reshape(-1, VOCAB)
        ahead = F.cross_entropy(later, targets[:, 1:].reshape(-1), ignore_index=-1, reduction="sum")
        return super().loss(logits, targets) + 0.01 * ahead + 1e-3 * self.head.weight.square().sum()


@idea
class EntropyBonus(Plain):
    def loss(self, logits, targets):
        logs = F.log_softmax(3 * torch.tanh(logits / 2), -1).flatten(0, 1)
        weights = torch.linspace(0.5, 2, VOCAB, device=logs.device)
        loss = F.nll_loss(logs, targets.flatten().clamp(min=0), weights, ignore_index=0)
        return loss + 0.1 * (logs.exp() * logs).sum(-1).mean()


@idea
class LossByIndexing(Plain):
    def loss(self, logits, targets):
        logs, ids = logits.flatten(0, 1).log_softmax(-1), targets.flatten()
        shares = torch.full_like(logs, 0.002).scatter_(-1, ids.clamp(min=0)[:, None], 0.9)
        picked = logs[torch.arange(len(ids), device=ids.device), ids]
        spread = logits.var((0, 1)).mean() + logits.norm(3, -1).mean()
        return 0.1 * spread - picked.mean() - (shares * logs).sum(-1).mean()


@idea
class SelfDistillation(Plain):
    def forward(self, tokens, targets):
        early = self.embed(tokens)
        late = self.layer(early, tokens)
        student, teacher = self.logits(early).flatten(0, 1), self.logits(late).flatten(0, 1)
        shares = teacher.detach().softmax(-1)
        return (
            F.cross_entropy(student, shares)
            + F.kl_div(student.log_softmax(-1), shares, reduction="batchmean")
            + F.binary_cross_entropy_with_logits(
                teacher, F.one_hot(tokens.flatten(), VOCAB).float()
            )
            + F.smooth_l1_loss(early[:, :-1].atan(), late[:, 1:].asinh())
            - F.cosine_similarity(early, late, -1).mean()
        )


# What PyTorch has to run.


@falls_back_at("fft_rfft")
class Fourier(Plain):
    def more(self):
        return {"kernel": vector(LENGTH, WIDTH)}

    def mlp(self, n):
        size = 2 * n.size(1)
        spectrum = torch.fft.rfft(n.float(), size, 1) * torch.fft.rfft(self.kernel, size, 0)
        return super().mlp(torch.fft.irfft(spectrum, size, 1)[:, : n.size(1)])


class Expert(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@falls_back_at("nonzero")
class Router(Plain):
    def more(self):
        experts = nn.ModuleList(Expert(WIDTH, WIDTH) for _ in range(3))
        return {"router": linear(WIDTH, 3), "experts": experts}

    def mlp(self, n):
        flat = n.flatten(0, 1)
        shares, chosen = self.router(flat).softmax(-1).topk(2)
        result = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            result.index_add_(0, rows, expert(flat[rows]) * shares[rows, ranks, None])
        return result.view_as(n)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


@falls_back_at("autograd.Function")
class OwnGradient(Plain):
    def activation(self, h):
        return _Reversed.apply(h)


@torch.compiler.allow_in_graph
def _unseen(x):
    return _Reversed.apply(2 * x)


@falls_back_at("_unseen")
class HiddenOwnGradient(Plain):
    def activation(self, h):
        return _unseen(h)


@falls_back_at("scaled_dot_product_attention")
class BiasedScores(Plain):
    def attend(self, q, k, v, tokens):
        distance = torch.arange(q.size(2), device=q.device)
        bias = (0.1 * (distance - distance[:, None])).masked_fill(~causal(q), -math.inf)
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))


@falls_back_at("batch_norm")
class BatchStatistics(Plain):
    def more(self):
        return {"statistics": nn.BatchNorm1d(2 * WIDTH)}

    def activation(self, h):
        return self.statistics(h.flatten(0, 1)).view_as(h).relu()


@falls_back_at("linear")
class MixesPositions(Plain):
    def more(self):
        return {"across": linear(LENGTH, LENGTH)}

    def mlp(self, n):
        return super().mlp(self.across(n.mT).mT + n.flip(0) + n.mean(1, keepdim=True))

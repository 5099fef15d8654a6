"""Ten small architectures whose source runs on either framework. `mutants.py` rewrites the import below."""

from mutation import pytorch_api as api

WIDTH = 16


class ResidualNet(api.Module):
    shapes = ((2, 3, 8, 8),)

    def __init__(self):
        super().__init__()
        self.stem, self.norm = api.create_conv(3, 8, 3, 2, 1), api.BatchNorm(8, eps=1e-3)
        self.conv1, self.conv2 = api.create_conv(8, 8, 3, 1, 1), api.create_conv(8, 8, 3, 1, 1)
        self.head = api.Linear(8, 5)

    def forward(self, x):
        x = api.relu(self.norm(self.stem(x)))
        y = api.relu(self.conv1(x))
        y = self.conv2(y)
        x = api.relu(x + y * 0.5)
        return self.head(x.mean((2, 3)))


class SqueezeExcitation(api.Module):
    shapes = ((2, 8, 6, 6),)

    def __init__(self):
        super().__init__()
        self.expand, self.project = api.create_conv(8, 16, 1, 1, 0), api.create_conv(16, 8, 1, 1, 0)
        self.reduce, self.restore = api.Linear(16, 4), api.Linear(4, 16)

    def forward(self, x):
        y = self.expand(x)
        y = y * (y + 3).clamp(0, 6) / 6
        gate = api.relu(self.reduce(y.mean((2, 3))))
        gate = api.sigmoid(self.restore(gate))
        y = y * gate.unsqueeze(2).unsqueeze(3)
        return x + self.project(y)


class Encoder(api.Module):
    shapes = ((2, 6, WIDTH),)

    def __init__(self):
        super().__init__()
        self.norm = api.create_layer_norm(WIDTH, 1e-5)
        self.qkv, self.out = api.Linear(WIDTH, 3 * WIDTH), api.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm(x)).reshape(batch, length, 3, 4, 4).permute(2, 0, 3, 1, 4)
        scores = qkv[0] @ qkv[1].swapaxes(2, 3)
        scores = scores * 0.5
        y = api.softmax(scores, 3) @ qkv[2]
        y = y.swapaxes(1, 2).reshape(batch, length, WIDTH)
        return x + self.out(y)


class WindowedDecoder(api.Module):
    shapes = ((2, 6, WIDTH),)

    def __init__(self):
        super().__init__()
        self.query, self.key = api.Linear(WIDTH, WIDTH), api.Linear(WIDTH, WIDTH)
        self.value = api.Linear(WIDTH, WIDTH)

    def forward(self, x):
        positions = api.arange(x.shape[1])
        distances = positions.unsqueeze(1) - positions.unsqueeze(0)
        scores = self.query(x) @ self.key(x).swapaxes(1, 2) / 4
        scores = scores - distances * 0.25
        scores = scores.masked_fill(distances < 0, -1e9)
        scores = scores.masked_fill(distances >= 12, -1e9)
        return api.softmax(scores, 2) @ self.value(x)


class GatedMlp(api.Module):
    shapes = ((2, 5, WIDTH),)

    def __init__(self):
        super().__init__()
        self.gate, self.up = api.Linear(WIDTH, 32), api.Linear(WIDTH, 32)
        self.down = api.Linear(32, WIDTH)

    def forward(self, x):
        variance = (x * x).mean(2, True)
        y = x / (variance + 1e-5).sqrt()
        gate = self.gate(y)
        gate = gate * api.sigmoid(gate)
        y = self.down(gate * self.up(y))
        y = api.tanh(y / 30) * 30
        return x + y


class Rotary(api.Module):
    shapes = ((2, 6, WIDTH),)

    def __init__(self):
        super().__init__()
        self.project, self.head = api.Linear(WIDTH, WIDTH), api.Linear(WIDTH, 4)

    def forward(self, x):
        frequencies = (api.arange(8) * -1.15).exp()
        angles = api.arange(x.shape[1]).unsqueeze(1) * frequencies
        angles = api.cat([angles, angles], 1)
        y = self.project(x)
        rotated = api.cat([y[:, :, 8:] * -1, y[:, :, :8]], 2)
        y = y * angles.cos() + rotated * angles.sin()
        return self.head(y)


class Recurrent(api.Module):
    shapes = ((2, 4, 8),)

    def __init__(self):
        super().__init__()
        self.update, self.reset, self.candidate = api.Linear(16, 8), api.Linear(16, 8), api.Linear(16, 8)

    def forward(self, x):
        state = x[:, 0] * 0.1
        for step in range(x.shape[1]):
            joined = api.cat([x[:, step], state], 1)
            update = api.sigmoid(self.update(joined))
            reset = api.sigmoid(self.reset(joined) + 1)
            candidate = api.tanh(self.candidate(api.cat([x[:, step], reset * state], 1)))
            state = (1 - update) * state + update * candidate
        return state


class Mixer(api.Module):
    shapes = ((2, 3, 8, 8),)

    def __init__(self):
        super().__init__()
        self.patches, self.norm = api.create_conv(3, WIDTH, 2, 2, 0), api.create_layer_norm(WIDTH, 1e-6)
        self.tokens, self.channels = api.Linear(WIDTH, WIDTH), api.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.patches(x).reshape(x.shape[0], WIDTH, -1)
        x = x.swapaxes(1, 2)
        y = self.tokens(self.norm(x).swapaxes(1, 2))
        x = x + api.gelu(y).swapaxes(1, 2)
        x = x + api.gelu(self.channels(x)) * 0.1
        return x.mean(1)


class VariationalEncoder(api.Module):
    shapes = ((4, WIDTH), (4, 8))

    def __init__(self):
        super().__init__()
        self.hidden, self.moments = api.Linear(WIDTH, WIDTH), api.Linear(WIDTH, WIDTH)

    def forward(self, x, noise):
        moments = self.moments(api.relu(self.hidden(x)))
        mean, log_variance = moments[:, :8], moments[:, 8:]
        log_variance = log_variance.clamp(-30, 20)
        sample = mean + (log_variance * 0.5).exp() * noise
        divergence = (mean * mean + log_variance.exp() - 1 - log_variance).sum(1) * 0.5
        return sample, divergence


class DualEncoder(api.Module):
    shapes = ((4, 3, WIDTH), (4, WIDTH))

    def __init__(self):
        super().__init__()
        self.image, self.text = api.Linear(WIDTH, 8), api.Linear(WIDTH, 8)

    def forward(self, image, text):
        image = self.image(image).mean(1)
        text = api.tanh(self.text(text))
        image = image / (image * image).sum(1, True).sqrt()
        text = text / (text * text).sum(1, True).sqrt()
        logits = image @ text.swapaxes(0, 1)
        logits = logits * 14.3
        return api.softmax(logits, 1), api.softmax(logits, 0)
